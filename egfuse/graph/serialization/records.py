"""JSON that may be damaged in any way, taken apart field by field. Fusion and tuning files share it."""

import json
import os
import reprlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from egfuse.ir.limits import MAX_ENTRIES, MAX_FILE_BYTES
from egfuse.support.errors import Error, within

T = TypeVar("T")

_KINDS = {int: "an integer", str: "a string", list: "a list", dict: "an object"}


class Record:
    """A JSON object, each of whose fields must be taken."""

    def __init__(self, fields: Any) -> None:
        if not isinstance(fields, dict):
            raise Error(f"an object is needed, not {reprlib.repr(fields)}")
        self.fields = dict(fields)

    @classmethod
    @contextmanager
    def at(cls, place: str, fields: Any) -> Iterator[Self]:
        """Errors inside name the `place`."""
        with within(place):
            yield (record := cls(fields))
            record.close()

    @classmethod
    def document(cls, data: bytes, format: str, newest: int) -> tuple[Self, int]:
        """The top level of a file, less its format; and its version, which is from 1 to `newest`."""
        if len(data) > MAX_FILE_BYTES:
            raise Error(f"a file has at most {MAX_FILE_BYTES >> 20} MiB")
        try:
            fields = json.loads(data, object_pairs_hook=_without_duplicates)
        except ValueError as error:
            raise Error(f"it is not valid JSON: {error}") from None
        except RecursionError:
            raise Error("its lists and objects nest too deep") from None
        if not isinstance(fields, dict) or fields.pop("format", None) != format:
            raise Error(f'it lacks "format": "{format}"')
        if not 1 <= (found := (top := cls(fields)).get("version", int)) <= newest:
            known = "version 1" if newest == 1 else f"versions 1 to {newest}"
            advice = ": upgrade egfuse" if found > newest else ""
            raise Error(f"it has format version {reprlib.repr(found)}, and this egfuse reads {known}{advice}")
        return top, found

    def take(self, key: str) -> Any:
        if key not in self.fields:
            raise Error(f"the field {key!r} is missing")
        return self.fields.pop(key)

    def get(self, key: str, kind: type[T]) -> T:
        return typed(self.take(key), kind, key)

    def each(self, key: str, kind: type[T]) -> tuple[T, ...]:
        return tuple(typed(value, kind, key) for value in self.get(key, list))

    def entries(self, key: str) -> Iterator[tuple[str, Any]]:
        """The place and the fields of each object in a list."""
        return ((f"{key}[{position}]", fields) for position, fields in enumerate(self.get(key, list)))

    def close(self) -> None:
        for key in self.fields:
            raise Error(f"the field {reprlib.repr(key)} does not belong here")


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """Of a file that is too large, or has no end, it reads only enough to show that."""
    try:
        with open(os.fspath(path), "rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Error(error.strerror) from None
    except (TypeError, ValueError) as error:
        raise Error(f"it is not a path: {error}") from None


def typed(value: Any, kind: type[T], key: str) -> T:
    if type(value) is not kind:
        raise Error(f"{key!r} needs {_KINDS[kind]}, not {reprlib.repr(value)}")
    if isinstance(value, list) and len(value) > MAX_ENTRIES:
        raise Error(f"{key!r} has at most {MAX_ENTRIES:,} entries, not {len(value):,}")
    return value


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise Error(f"the key {reprlib.repr(key)} is given twice")
    return fields
