"""The PyTorch front end: a backend for `torch.compile`, and `capture`, which makes one fusion of a function."""

import torch

if torch.__version__ < (2, 10):  # type: ignore[operator]
    raise ImportError(f"egfuse.torch needs PyTorch 2.10 or later, and this is {torch.__version__}")

from egfuse.torch.counts import report
from egfuse.torch.dynamo import backend
from egfuse.torch.single_fusion import capture

__all__ = ["backend", "capture", "report"]
