"""A copy of a call's memories where a target wants them, with the arguments in the very same layouts."""

from dataclasses import replace

from egfuse.runtime import driver
from egfuse.runtime.transfer import to_gpu, to_numpy
from tests.fuzz.case import Place


class OnHost:
    def __init__(self, call):
        self._memories = [memory.copy() for memory in call.memories]
        self.arguments = call.arrays(self._memories)

    def memories(self):
        return self._memories


class OnGpu:
    """In egfuse's own arrays, which have every dtype and negative strides, and take no time to import."""

    def __init__(self, call):
        self._memories = [to_gpu(memory, driver.current_gpu()) for memory in call.memories]
        self.arguments = [self._view(each) if isinstance(each, Place) else each for each in call.arguments]

    def _view(self, place):
        whole = self._memories[place.memory]
        description = replace(whole.description, shape=place.shape, strides=place.strides)
        return replace(whole, address=whole.address + place.offset * whole.dtype.itemsize, description=description)

    def memories(self):
        return [to_numpy(memory) for memory in self._memories]
