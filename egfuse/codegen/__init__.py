"""A `Plan` to kernel IR (`lower/`, `ir.py`), and kernel IR to source (`legalize/`, then `cuda.py` or `llvm/`)."""
