"""Compares `torch.compile(backend="egfuse")` with eager on random functions: `python -m tests.fuzz.compiled`."""
