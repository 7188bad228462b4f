"""The PyTorch front end: a backend for `torch.compile`, and `capture`, which makes one fusion of a function."""

from egfuse.torch.capturing import capture
from egfuse.torch.counts import report
from egfuse.torch.dynamo import backend

__all__ = ["backend", "capture", "report"]
