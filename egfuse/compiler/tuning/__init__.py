"""Tuning files, which `egfuse tune` writes and the pipeline follows. The search that measures plans is in `tune/`."""
