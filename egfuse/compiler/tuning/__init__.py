"""Tuning files, which `egfuse tune` writes and the pipeline follows."""
