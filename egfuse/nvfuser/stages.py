"""Builds a definition for one signature of its inputs, and cuts it into fusions with PyTorch's calls between them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from egfuse.graph import functions
from egfuse.graph.fusion import Fusion, is_scalar
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import Number, bool_
from egfuse.ir.extents import names_in, symbol
from egfuse.ir.graph import Argument, Check
from egfuse.ir.index import Expr, Index, row_major
from egfuse.ir.terms import Cast, Input, Shape, Term, View, walk
from egfuse.nvfuser import arguments, layouts
from egfuse.nvfuser.builder import Builder, LibraryCall, Operand, Quantity
from egfuse.nvfuser.errors import refusing
from egfuse.nvfuser.record import Record
from egfuse.nvfuser.values import Scalar, Val
from egfuse.support.errors import Error


@dataclass(frozen=True)
class Array:
    shape: Shape
    strides: tuple[Index, ...]


# What a build knows of an input: an array, or the value of a scalar that decides a shape. None: it is any number.
Known = Array | Number | Expr | None


@dataclass(frozen=True)
class Result:
    """Where one of the tensors that `execute` returns is found."""

    value: int  # among the arguments of the whole fusion, and then its outputs
    expanded: Shape = ()  # the shape that it is broadcast to, if it is


@dataclass(frozen=True)
class Whole:
    """A definition as one fusion. After its inputs, that takes `dummies`, a seed, and the results of `calls`."""

    fusion: Fusion
    dummies: tuple[Shape, ...]  # arrays that are never read: they carry a symbol's size, or the device
    draws: int
    calls: tuple[LibraryCall, ...]
    results: tuple[Result, ...]


def build(definition: Record, signature: Sequence[Known]) -> Whole:
    b, built = Builder(), dict[Val, Any]()
    for value, known in zip(definition.declared, signature, strict=True):
        built[value] = _input(b.fusion, value, known)
    arrays = [known for known in signature if isinstance(known, Array)]
    carried = names_in(*(extent for array in arrays for extent in array.shape))
    symbols = names_in(*(known for known in signature if isinstance(known, Expr)))
    dummies: list[Shape] = [(symbol(name),) for name in symbols if name not in carried]
    if not arrays and not dummies:
        dummies.append(())
    for shape in dummies:
        b.fusion.input(shape, bool_, strides=[0] * len(shape))
    for value in definition.live():
        if (statement := value.statement) is None and value not in built:
            if not isinstance(value, Scalar):
                raise Error(f"{value} is from rfactor or a cache, and can only be scheduled")
            built[value] = value.draft
        elif statement is not None and value not in built:
            with refusing(f"fd.ops.{statement.op.name}", statement.line):
                results = arguments.build(b, statement.op, statement.arguments, built.__getitem__)
            built.update(zip(statement.results, results, strict=True))
            # A tensor that is made from no input carries its conditions, which matter even if only its size is used.
            b.fusion.assume(condition for x in results if isinstance(x, Tensor) for condition in x.conditions)
    for value, schedule in definition.schedules.items():
        if value in built and value.statement is not None:
            schedule.apply(b.fusion, built[value])
    return Whole(b.fusion, tuple(dummies), b.draws, tuple(b.calls), tuple(_outputs(definition, b, built)))


def _input(fusion: Fusion, value: Val, known: Known) -> Operand:
    dtype = value.draft.dtype
    if isinstance(known, Array):
        return fusion.input(known.shape, dtype, strides=known.strides, name=value.name)
    number = functions.astype(fusion.scalar(dtype, name=value.name), dtype)
    return Quantity(dtype, number if known is None else known) if isinstance(value, Scalar) else number


def _is_view_of_input(term: Term) -> bool:
    while isinstance(term.head, View):
        term = term.operands[0]
    return isinstance(term.head, Input) and not term.head.scalar


def _outputs(definition: Record, b: Builder, built: Mapping[Val, Any]) -> Iterator[Result]:
    fusion, found = b.fusion, dict[Val, Result]()
    for output in definition.results:
        if output.alias is not None:
            with refusing("fd.add_output"):
                functions.assign(built[output.alias], built[output.tensor])
            found[output.alias] = Result(definition.inputs().index(output.alias))
            if built[output.tensor].term.type == built[output.alias].term.type:  # or it was cast, or broadcast
                found[output.tensor] = found[output.alias]
    terms = [built[output.tensor].term for output in definition.results]
    ranks = layouts.inherited_ranks(fusion, terms, b.filled)
    for output, term in zip(definition.results, terms, strict=True):
        if isinstance(head := term.head, Input) and not head.scalar and head.position not in fusion.updates:
            found.setdefault(output.tensor, Result(head.position))
        if output.alias is None and (output.tensor not in found or output.stride_order):
            tensor, strides, expanded = built[output.tensor], None, ()
            if output.stride_order:
                strides = layouts.dense_strides(tensor.shape, layouts.ranks_of(output.stride_order, tensor.ndim))
            elif not _is_view_of_input(tensor.term) and 0 not in tensor.shape:
                stored = tensor[tuple(slice(None) if rank else slice(1) for rank in ranks[tensor.term])]
                strides = layouts.dense_strides(stored.shape, layouts.with_unit_axes(ranks[tensor.term]))
                tensor, expanded = stored, () if stored.shape == tensor.shape else tensor.shape
            found[output.tensor] = Result(len(fusion.arguments) + len(fusion.results), expanded)
            fusion.output(tensor, strides=strides, name=output.tensor.name)
        if output.alias is None:
            yield found[output.tensor]


@dataclass(frozen=True)
class Stage:
    """One fusion, or one call of PyTorch's. It reads and writes numbered values."""

    work: Fusion | LibraryCall
    reads: tuple[int, ...]
    writes: tuple[int, ...]


def cut(whole: Whole) -> list[Stage]:
    """Calls that do not depend on each other come after one fusion, which makes the operands of them all."""
    fusion, count = whole.fusion, len(whole.fusion.arguments)
    outputs = tuple(range(count, count + len(fusion.results)))
    if not whole.calls:
        return [Stage(fusion, tuple(range(count)), outputs)]
    places = {argument.term: position for position, argument in enumerate(fusion.arguments)}
    waiting, stages, free = list(whole.calls), list[Stage](), count + len(outputs)
    while waiting:
        unknown = {call.result for call in waiting}
        ready = [call for call in waiting if unknown.isdisjoint(walk(call.operands, places.__contains__))]
        waiting = [call for call in waiting if call not in ready]
        wanted = [term for call in ready for term in call.operands]
        later = [*(term for call in waiting for term in call.operands), *fusion.roots]
        if stored := [term for term in dict.fromkeys([*wanted, *_shared(wanted, later, places)]) if term not in places]:
            part, reads, new = _part(fusion, stored, places)
            for term in stored:
                strides = None if _is_view_of_input(new[term]) else row_major(term.shape)
                part.output(Tensor(new[term], part), strides=strides)
                places[term], free = free, free + 1
            stages.append(Stage(part, reads, tuple(places[term] for term in stored)))
        stages += [Stage(call, tuple(places[x] for x in call.operands), (places[call.result],)) for call in ready]
    if not fusion.roots:
        return stages
    part, reads, new = _part(fusion, fusion.roots, places, [fusion.arguments[n].term for n in fusion.updates])
    part.results = [replace(result, term=new[result.term]) for result in fusion.results]
    part.assume(Check(new[check.failed], check.message) for check in fusion.checks.values())
    part.updates = {reads.index(position): new[term] for position, term in fusion.updates.items()}
    return [*stages, Stage(part, reads, outputs)]


def _shared(now: Sequence[Term], later: Sequence[Term], places: Mapping[Term, int]) -> list[Term]:
    """The work under `now` that `later` needs too. Views, widening casts and constants are made again."""
    costly, varying = set[Term](), set[Term]()
    for term in walk(now, places.__contains__):
        if (term in places and term.shape) or not varying.isdisjoint(term.operands):
            varying.add(term)
            is_wider = isinstance(term.head, Cast) and term.dtype.itemsize >= term.operands[0].dtype.itemsize
            if not isinstance(term.head, View) and not is_wider and len(term.type.dtypes) == 1:
                costly.add(term)
    return [term for term in walk(later, lambda term: term in places or term in costly) if term in costly]


def _part(
    fusion: Fusion, roots: Sequence[Term], places: Mapping[Term, int], changed: Sequence[Term] = ()
) -> tuple[Fusion, tuple[int, ...], dict[Term, Term]]:
    """A fusion with the inputs that `roots` need, the values that it reads, and its own terms for theirs."""
    terms, part, new = walk([*roots, *changed], places.__contains__), Fusion(), dict[Term, Term]()
    taken = [term for term in terms if term in places]
    arrays = [argument.term for argument in fusion.arguments if not is_scalar(argument)]
    for name in names_in(*(extent for array in arrays for extent in array.shape)):
        if not any(symbol(name) in term.shape for term in taken):
            taken.append(next(array for array in arrays if symbol(name) in array.shape))
    if all(isinstance(term.head, Input) and term.head.scalar for term in taken):
        taken.append(arrays[0])  # for its device
    for term in taken:
        old = Argument(f"t{places[term]}", term, row_major(term.shape), 16)
        old = fusion.arguments[term.head.position] if isinstance(term.head, Input) else old
        if is_scalar(old):
            new[term] = part.scalar(term.dtype, name=old.name).term
        else:
            new[term] = part.input(term.shape, term.dtype, strides=old.strides, name=old.name).term
    for term in terms:
        if term not in new:
            new[term] = Term(term.head, *(new[operand] for operand in term.operands))
    part.schedules = {
        new[term]: steps for term, steps in fusion.schedules.items() if term in new and term not in places
    }
    return part, tuple(places[term] for term in taken), new
