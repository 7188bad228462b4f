"""Definitions that are written alike share an id, and what is compiled."""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from egfuse.compiler.options import parse_options
from egfuse.nvfuser.errors import Refused
from egfuse.nvfuser.executor import FusionExecutorCache
from egfuse.nvfuser.fusion import Fusion
from egfuse.runtime.memo import Memo
from egfuse.support.atomic import write_files

_FORMAT = {"format": "egfuse definition ids", "version": 1}


@dataclass
class _Entry:
    number: int
    executor: FusionExecutorCache | None = None  # None: only its id was loaded


def _renumbered(text: str) -> str:
    """Names also count the values that no output needs, so a definition and its printed form differ in them."""
    numbers: dict[str, int] = {}
    return re.sub(r"\b(?:tv|c)\d+\b", lambda name: f"v{numbers.setdefault(name[0], len(numbers))}", text)


class LRUCache:
    def __init__(self, max_fusions: int = 16384) -> None:
        if max_fusions < 1:
            raise Refused(f"a cache must hold at least one fusion, not {max_fusions}")
        self._entries: Memo[str, _Entry] = Memo(max_fusions)
        self._lookups = self._hits = 0
        self._numbers = itertools.count()  # which gives no two threads the same

    def _entry(self, fusion: Fusion) -> _Entry:
        # Two rules of one name print alike.
        rules = [rule.fingerprint for rule in parse_options(fusion.options).rules] if "rules" in fusion.options else []
        key = hashlib.sha256(f"{_renumbered(fusion.print_math())}{fusion.options!r}{rules}".encode()).hexdigest()
        known = self._entries.pop(key, None)
        entry = self._entries.keep(key, known or _Entry(next(self._numbers)))
        self._lookups, self._hits = self._lookups + 1, self._hits + bool(known)
        return entry

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        executor = FusionExecutorCache(fusion)  # which refuses an empty definition
        entry = self._entry(fusion)
        entry.executor = entry.executor or executor
        return entry.executor

    def num_fusions(self) -> int:
        return len(self._entries)

    def stats(self) -> str:
        return f"{self.num_fusions()} fusions, {self._lookups} lookups, {self._hits} hits"


class LruFusionCache:
    """Decorates a function that returns a `FusionDefinition`."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self.cache = LRUCache(max_fusions)

    def __call__(self, create: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(create)
        def cached(*args: Any, **kwargs: Any) -> Any:
            definition = create(*args, **kwargs)
            definition.fec = self.cache.cache_compile(definition.fusion)
            return definition

        vars(cached).update(stats=self.cache.stats, num_fusions=self.cache.num_fusions)
        return cached


class FusionCache(LRUCache):
    """The one that every `FusionDefinition` uses."""

    _shared: ClassVar["FusionCache | None"] = None

    @staticmethod
    def get(max_fusions: int = 16384) -> "FusionCache":
        FusionCache._shared = FusionCache._shared or FusionCache(max_fusions)
        return FusionCache._shared

    @staticmethod
    def reset() -> None:
        FusionCache._shared = None

    def number_of(self, fusion: Fusion) -> int:
        self.cache_compile(fusion)
        return self._entry(fusion).number

    def fusion_numbered(self, number: int) -> Fusion:
        for entry in list(self._entries.values()):
            if entry.number == number and entry.executor is not None:
                return entry.executor.fusion()
        raise Refused(f"no definition with the id {number!r} has been written in this process")

    def serialize(self, filename: str) -> None:
        """Just the ids: the kernels are in egfuse's disk cache already."""
        numbers = {key: entry.number for key, entry in self._entries.items()}
        try:
            write_files({Path(filename): json.dumps(_FORMAT | {"ids": numbers}).encode()})
        except OSError as error:
            raise Refused(f"cannot save to {filename}: {error.strerror}") from None

    def deserialize(self, filename: str) -> None:
        try:
            saved = json.loads(Path(filename).read_bytes())
        except (OSError, ValueError) as error:
            raise Refused(f"cannot load {filename}: {error}") from None
        numbers = saved.pop("ids", None) if isinstance(saved, dict) else None
        if saved != _FORMAT or not isinstance(numbers, dict) or any(type(n) is not int for n in numbers.values()):
            raise Refused(f"{filename} is not from FusionCache.serialize of this egfuse")
        if self._entries:
            raise Refused("only an empty FusionCache can be loaded into: call FusionCache.reset() first")
        for key, number in numbers.items():
            self._entries.keep(key, _Entry(number))
        self._numbers = itertools.count(max(numbers.values(), default=-1) + 1)


def enable_automatic_serialization() -> None:
    """egfuse always keeps kernels in its disk cache."""
