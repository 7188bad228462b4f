"""A fusion, the calls to make of it and the way to compile it: all that a failure needs to be seen again."""

import json
from dataclasses import asdict, dataclass, field

import numpy as np

import egfuse as eg
from egfuse.graph.files import from_json
from egfuse.graph.sizes import measure
from egfuse.ir.dtypes import DTYPES


@dataclass(frozen=True)
class Place:
    """Where an array lies in one of a call's memories, in elements."""

    memory: int
    offset: int  # of element (0, ..., 0)
    shape: tuple
    strides: tuple

    def view(self, memories):
        memory = memories[self.memory]
        strides = [stride * memory.itemsize for stride in self.strides]
        return np.ndarray(self.shape, memory.dtype, memory, self.offset * memory.itemsize, strides)


@dataclass(frozen=True)
class Call:
    memories: tuple  # flat arrays, which several arguments may share
    arguments: tuple  # each a `Place` or a number

    @staticmethod
    def of(*given):
        """With each array dense, in a memory of its own."""
        memories, arguments = [], []
        for argument in given:
            if isinstance(argument, np.ndarray):
                dense = np.array(argument, order="C")
                strides = tuple(stride // dense.itemsize for stride in dense.strides)
                arguments.append(Place(len(memories), 0, dense.shape, strides))
                memories.append(dense.reshape(-1))
            else:
                arguments.append(argument)
        return Call(tuple(memories), tuple(arguments))

    @property
    def shapes(self):
        return [argument.shape if isinstance(argument, Place) else () for argument in self.arguments]

    def arrays(self, memories=None):
        """The arguments, in the call's own memories or in copies of them."""
        memories = self.memories if memories is None else memories
        return [argument.view(memories) if isinstance(argument, Place) else argument for argument in self.arguments]


@dataclass(frozen=True, kw_only=True)
class Settings:
    numerics: str = "default"
    without: tuple = ()
    random_terms: bool = False  # any acyclic choice of e-nodes
    random_schedules: bool = False  # any legal boundaries and schedules
    few_schedules: bool = False  # only a random few of each body's schedules are costed
    choice_seed: int = 0  # the seed of those three
    reloaded: bool = False  # the fusion comes back from its file, and the kernels from the disk cache
    tensor_cores: bool = False  # they get every kernel that they can run
    donated: bool = False  # kernels may write over the arguments that stay unchanged, or over copies of them
    wide_indices: bool = False  # all but the smallest are computed in 64 bits, as those of huge tensors are


@dataclass(frozen=True)
class Case:
    fusion: eg.Fusion
    calls: tuple
    settings: Settings = field(default_factory=Settings)

    @property
    def arguments(self):
        return self.calls[0].arrays()

    @property
    def sizes(self):
        return measure(self.fusion, self.calls[0].shapes)

    def __reduce__(self):
        """Equal terms are one object, which a pickle would not keep."""
        return _restored, (self.fusion.to_json(), _plain(self), _bytes(self))

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.fusion.save(folder / "fusion.json")
        (folder / "calls.json").write_text(json.dumps(_plain(self)) + "\n")
        np.savez_compressed(folder / "memories.npz", **_bytes(self))

    @staticmethod
    def load(folder):
        texts = [(folder / name).read_text() for name in ("fusion.json", "calls.json")]
        with np.load(folder / "memories.npz") as memories:
            return _restored(texts[0], json.loads(texts[1]), memories)


def _plain(case):
    calls = [
        {
            "memories": [memory.dtype.name for memory in call.memories],
            "arguments": [asdict(each) if isinstance(each, Place) else each for each in call.arguments],
        }
        for call in case.calls
    ]
    return {"settings": asdict(case.settings), "calls": calls}


def _bytes(case):
    """NumPy's files cannot name the dtypes of ml_dtypes."""
    return {
        f"{number}.{position}": memory.view(np.uint8)
        for number, call in enumerate(case.calls)
        for position, memory in enumerate(call.memories)
    }


def _restored(text, plain, memories):
    def record(kind, fields):
        return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()})

    calls = [
        Call(
            tuple(memories[f"{number}.{k}"].view(DTYPES[name].numpy).copy() for k, name in enumerate(call["memories"])),
            tuple(record(Place, each) if isinstance(each, dict) else each for each in call["arguments"]),
        )
        for number, call in enumerate(plain["calls"])
    ]
    return Case(from_json(text), tuple(calls), record(Settings, plain["settings"]))
