"""A fusion from a file, which is data and may be damaged in any way."""

import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from egfuse.graph.dtypes import DType, as_dtype, bool_, int64
from egfuse.graph.errors import Error
from egfuse.graph.extents import MAX_INTEGER, MAX_RANK, Constraint, names_in
from egfuse.graph.files.expressions import parse
from egfuse.graph.files.writing import FORMAT, VERSION
from egfuse.graph.fusion import Fusion
from egfuse.graph.index import Index
from egfuse.graph.monoids import MONOIDS
from egfuse.graph.ops import OPS
from egfuse.graph.safety import require_in_range
from egfuse.graph.schedules import Step, replay
from egfuse.graph.signature import Check
from egfuse.graph.tensor import Tensor
from egfuse.graph.terms import (
    Cast,
    Component,
    Full,
    Gather,
    Head,
    IndexMap,
    Iota,
    Pointwise,
    Reduce,
    Scan,
    Scatter,
    Select,
    Term,
    View,
    map_indices,
)

MAX_BYTES = 64 << 20
MAX_NODES = 200_000

T = TypeVar("T")
_KINDS = {int: "an integer", str: "a string", list: "a list"}


def load(path: str | os.PathLike[str]) -> Fusion:
    """The fusion that `Fusion.save` wrote to `path`."""
    with _within(f"cannot load {path}"):
        try:
            with open(os.fspath(path), "rb") as file:
                data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise Error(f"a fusion file has at most {MAX_BYTES >> 20} MiB")
            document = json.loads(data, object_pairs_hook=_without_duplicates)
        except OSError as error:
            raise Error(error.strerror) from None
        except (ValueError, RecursionError) as error:
            raise Error(f"it is not valid JSON: {error}") from None
        return _fusion(document)


def from_json(text: str) -> Fusion:
    return _fusion(json.loads(text))


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{place}: {error}") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise Error(f"a key is given twice among {[key for key, _ in pairs[:20]]}")
    return fields


class _Record:
    """A JSON object, each of whose fields must be taken before it is closed."""

    def __init__(self, fields: Any) -> None:
        if not isinstance(fields, dict):
            raise Error(f"an object is needed, not {fields!r:.60}")
        self.fields = fields

    def take(self, key: str) -> Any:
        if key not in self.fields:
            raise Error(f"the field {key!r} is missing")
        return self.fields.pop(key)

    def get(self, key: str, kind: type[T]) -> T:
        return _typed(self.take(key), kind, key)

    def integers(self, key: str) -> tuple[int, ...]:
        return tuple(_typed(value, int, key) for value in self.get(key, list))

    def index(self, key: str, rank: int = 0) -> Index:
        return _index(self.take(key), rank, key)

    def indices(self, key: str, rank: int = 0) -> tuple[Index, ...]:
        if len(values := self.get(key, list)) > MAX_RANK:
            raise Error(f"a tensor has at most {MAX_RANK} axes")
        return tuple(_index(value, rank, key) for value in values)

    def strides(self) -> tuple[Index, ...] | None:
        if self.fields.get("strides") is None:
            self.fields.pop("strides", None)
            return None
        return self.indices("strides")

    def dtype(self) -> DType:
        return as_dtype(self.get("dtype", str))

    def close(self) -> None:
        for key in self.fields:
            raise Error(f"the field {key!r:.60} does not belong here")


@contextmanager
def _record(fields: Any, place: str) -> Iterator[_Record]:
    with _within(place):
        yield (record := _Record(fields))
        record.close()


def _typed(value: Any, kind: type[T], key: str) -> T:
    if type(value) is not kind:
        raise Error(f"{key!r} needs {_KINDS[kind]}, not {value!r:.60}")
    return value


def _index(value: Any, rank: int, key: str) -> Index:
    if isinstance(value, str):
        return parse(value, rank)
    if abs(number := _typed(value, int, key)) > 2 * MAX_INTEGER:
        raise Error(f"{key!r} has a number that does not fit 64 bits")
    return number


def _fusion(document: Any) -> Fusion:
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise Error(f'it is not a fusion, since it lacks "format": "{FORMAT}"')
    top, fusion = _Record(document), Fusion()
    if (version := top.get("version", int)) != VERSION:
        advice = ": upgrade egfuse" if version > VERSION else ""
        raise Error(f"it has format version {version}, and this egfuse reads version {VERSION}{advice}")
    terms = _nodes(top.get("nodes", list), fusion)

    def tensor(record: _Record, key: str) -> Term:
        if len((term := _node(terms, record.get(key, int))).type.dtypes) > 1:
            raise Error("a reduction of several values is not a tensor")
        return term

    for position, fields in enumerate(top.get("outputs", list)):
        with _record(fields, f"outputs[{position}]") as entry:
            fusion.output(Tensor(tensor(entry, "node")), strides=entry.strides(), name=entry.get("name", str))
    for position, fields in enumerate(top.get("updates", list) if "updates" in top.fields else ()):
        with _record(fields, f"updates[{position}]") as entry:
            fusion.output(Tensor(tensor(entry, "node")), into=Tensor(tensor(entry, "into")))
    for position, fields in enumerate(top.get("checks", list)):
        with _record(fields, f"checks[{position}]") as entry:
            if (failed := tensor(entry, "failed")).dtype is not bool_:
                raise Error(f"a check needs a bool tensor, not {failed.dtype}")
            fusion.assume([Check(failed, entry.get("message", str))])
    for position, fields in enumerate(top.get("constraints", list)):
        with _record(fields, f"constraints[{position}]") as entry:
            fusion.assume([Constraint(entry.index("nonnegative"), entry.get("message", str))])
    for position, fields in enumerate(top.get("schedules", list)):
        with _record(fields, f"schedules[{position}]") as entry:
            if (term := tensor(entry, "node")) in fusion.schedules:
                raise Error("this node has a schedule already")
            fusion.schedules[term] = tuple(map(_step, entry.get("steps", list)))
            replay(term, fusion.schedules[term])
    top.close()
    return fusion


def _step(fields: Any) -> Step:
    with _record(fields, "a step") as step:
        return Step(step.get("stage", int), step.get("action", str), step.integers("args"))


def _node(terms: dict[int, Term], number: int) -> Term:
    if number not in terms:
        raise Error(f"no earlier node has the id {number}")
    return terms[number]


def _nodes(entries: list[Any], fusion: Fusion) -> dict[int, Term]:
    if len(entries) > MAX_NODES:
        raise Error(f"a fusion has at most {MAX_NODES} nodes")
    terms: dict[int, Term] = {}
    unproved: dict[tuple[object, ...], Term] = {}
    for position, fields in enumerate(entries):
        with _record(fields, f"nodes[{position}]") as node:
            if (number := node.get("id", int)) in terms:
                raise Error(f"the id {number} is taken")
            terms[number] = term = _term(node, terms, fusion)
            if not isinstance(term.head, Pointwise | Cast | Reduce | Component | Scan):
                if _is_symbolic(term):
                    unproved.setdefault((term.head, *(operand.shape for operand in term.operands)), term)
                else:
                    require_in_range(term, {})
    fusion.unproved = tuple(unproved.values())
    return terms


def _is_symbolic(term: Term) -> bool:
    indices = [extent for operand in term.operands for extent in operand.shape]

    def note(index: Index) -> Index:
        indices.append(index)
        return index

    map_indices(term.head, note)
    return bool(names_in(*indices))


def _term(node: _Record, terms: dict[int, Term], fusion: Fusion) -> Term:
    match op := node.get("op", str):
        case "input":
            return fusion.input(
                node.indices("shape"), node.dtype(), strides=node.strides(), name=node.get("name", str)
            ).term
        case "scalar":
            return fusion.scalar(node.dtype(), name=node.get("name", str)).term
    head = _head(op, node)
    term = Term(head, *(_node(terms, number) for number in (node.integers("args") if "args" in node.fields else ())))
    if isinstance(head, Reduce):
        _require_state(head, term.type.dtypes)
    return term


def _head(op: str, node: _Record) -> Head:
    if op in OPS and not OPS[op].internal:
        return Pointwise(op)
    match op:
        case "cast":
            return Cast(node.dtype())
        case "component":
            return Component(node.get("position", int))
        case "reduce":
            if (monoid := node.get("monoid", str)) not in MONOIDS:
                raise Error(f"{monoid!r:.60} is not a monoid")
            return Reduce(monoid, node.integers("axes"))
        case "full":
            dtype = node.dtype()
            return Full(node.indices("shape"), dtype, _bits(node.take("value"), dtype))
        case "iota":
            return Iota(shape := node.indices("shape"), node.index("value", len(shape)))
        case "view":
            return View(IndexMap(shape := node.indices("shape"), node.indices("index", len(shape))))
        case "scan" | "scan_prod" | "scan_max" | "scan_min":
            return Scan(node.get("axis", int), op.partition("_")[2] or "sum")
        case "gather" | "scatter" | "scatter_add":
            mapping = IndexMap(shape := node.indices("shape"), node.indices("index", len(shape) + 1))
            extent = node.index("extent")
            return Gather(mapping, extent) if op == "gather" else Scatter(mapping, extent, op == "scatter_add")
        case "select":
            shape = node.indices("shape")
            then, otherwise = (IndexMap(shape, node.indices(side, len(shape))) for side in ("then", "otherwise"))
            return Select(node.index("condition", len(shape)), then, otherwise)
    raise Error(f"{op!r:.60} is not an op")


def _bits(value: Any, dtype: DType) -> int:
    if dtype.is_float:
        finite = type(value) in (int, float) and abs(value) <= sys.float_info.max
        if value in ("inf", "-inf", "nan", "-nan") or (
            finite and math.isfinite(dtype.from_bits(dtype.to_bits(float(value))))
        ):
            return dtype.to_bits(float(value))
    elif type(value) is (int if dtype.is_integer else bool) and dtype.lowest <= value <= dtype.highest:
        return dtype.to_bits(value)
    raise Error(f"{value!r:.60} is not a value of dtype {dtype}")


def _require_state(head: Reduce, dtypes: tuple[DType, ...]) -> None:
    if head.monoid in ("argmax", "argmin"):
        typed = dtypes[1] is int64
    elif len(dtypes) > 1:
        typed = len(set(dtypes)) == 1 and dtypes[0].is_float
    else:
        typed = dtypes[0].kind in OPS[MONOIDS[head.monoid].stages[0].op].kinds
    if not typed or not head.axes:
        raise Error(f"{head.monoid} cannot reduce {'/'.join(map(str, dtypes))} over the axes {list(head.axes)}")
