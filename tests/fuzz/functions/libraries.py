"""The libraries that a drawn function runs in. `xp` has their own functions, under egfuse's names."""

from types import SimpleNamespace

import ml_dtypes  # noqa: F401  It gives NumPy the name bfloat16.
import numpy as np


class NumPy:
    xp, has_negative_steps, allows_overlap = np, True, True

    def array(self, values):
        return values

    def dtype(self, name):
        return np.dtype(name)

    def numpy(self, array):
        return np.asarray(array)


class Torch:
    """A write that overlaps its own operand, or names one element twice, has no defined result."""

    has_negative_steps = allows_overlap = False

    def __init__(self):
        import torch

        self.torch = torch
        self.xp = SimpleNamespace(**vars(torch))
        vars(self.xp).update(
            astype=lambda x, dtype: x.to(dtype, copy=True),
            expand_dims=lambda x, axis: x.unsqueeze(axis),
            flip=lambda x, axis: x.flip(range(x.ndim)[axis]),
            max=torch.amax,
            permute_dims=torch.permute,
            cumulative_sum=lambda x, axis: x.cumsum(range(x.ndim)[axis]),
        )

    def array(self, values):
        return self.torch.from_numpy(values.view(f"i{values.itemsize}")).view(self.dtype(values.dtype.name))

    def dtype(self, name):
        return getattr(self.torch, name)

    def numpy(self, array):
        """It shares the tensor's memory."""
        if not isinstance(array, self.torch.Tensor):
            return np.asarray(array)
        bits = array.view(getattr(self.torch, f"int{8 * array.itemsize}"))
        return bits.numpy().view(str(array.dtype).removeprefix("torch."))


LIBRARIES = {"numpy": NumPy, "torch": Torch}
