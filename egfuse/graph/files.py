"""Opens the files that `Fusion.save` writes."""

import os

from egfuse.graph.fusion import Fusion
from egfuse.graph.serialization.reader import read_into
from egfuse.graph.serialization.records import read_bytes
from egfuse.support.errors import within


def load(path: str | os.PathLike[str]) -> Fusion:
    """The fusion that `Fusion.save` wrote to `path`."""
    with within(f"cannot load {path}"):
        read_into(fusion := Fusion(), read_bytes(path))
    return fusion


def from_json(text: str) -> Fusion:
    read_into(fusion := Fusion(), text.encode())
    return fusion
