"""Gives terms their buffers: the caller's arguments and outputs, and scratch memory for values between kernels.

Scratch is laid out like the data that it comes from. If `x` is row-major, a stored `exp(x.T)` is column-major, so the
kernel that writes it transposes nothing.
"""

from collections.abc import Sequence
from dataclasses import replace

from egfuse.extract.buffers import Buffer, Result
from egfuse.extract.loops.inline import Store
from egfuse.extract.loops.space import strides_in
from egfuse.ir.dtypes import int32
from egfuse.ir.graph import Graph
from egfuse.ir.index import Loop, flatten, is_nonnegative, product, row_major, substitute, typical
from egfuse.ir.terms import Input, Reduce, Scatter, Select, Term, View, walk


class Storage:
    def __init__(self, graph: Graph, roots: Sequence[Term]) -> None:
        """`roots` are the terms chosen for `graph.roots`."""
        self.arguments = [
            Buffer(a.name, "scalar" if head.scalar else "argument", head.dtype, head.shape, a.strides, a.alignment, n)
            for n, a in enumerate(graph.arguments)
            if isinstance(head := a.term.head, Input)
        ]
        self.results: list[Result] = []
        self.outputs: dict[Term, list[Store]] = {}  # what the caller needs: results, updates and index checks
        self._scratch: dict[tuple[Term, int], tuple[Buffer, ...]] = {}
        self.temporaries: dict[Buffer, Buffer] = {}  # where each updated argument's new value is first written
        checked = len(graph.outputs) + len(graph.checks)
        for update, term in zip(graph.updates, roots[checked:], strict=True):
            if 0 not in (target := self.arguments[update.position]).shape:
                self.temporaries[target] = replace(target, name=f"new_{target.name}", role="scratch")
                self._require(Store(term, (self.temporaries[target],)))
        for position, (output, term) in enumerate(zip(graph.outputs, roots, strict=False)):
            if output.strides is None and (view := self._view(term)):
                self.results.append(view)
                continue
            strides = row_major(term.shape) if output.strides is None else output.strides
            buffer = Buffer(output.name, "output", term.dtype, term.shape, strides, position=position)
            self.results.append(Result(buffer, term.shape, strides))
            self._require(Store(term, (buffer,)))
        faults = Buffer("faults", "faults", int32, (len(graph.checks),), (1,), alignment=4)
        for position, term in enumerate(roots[len(graph.outputs) : checked]):
            self._require(Store(term, (faults,), position))
        self._orders: dict[Term, tuple[float, ...]] = {}
        for term in walk(self.outputs):
            self._orders[term] = self._natural_strides(term)
        self._homes: dict[Term, Term] = {}  # of a scatter's base: the last scatter that changes its buffer
        for term in reversed(self._orders):
            if isinstance(term.head, Scatter):
                self._homes[term.operands[0]] = self._homes.get(term, term)

    def copies_updated_argument(self, term: Term) -> bool:
        """Whether `term` copies an argument into its temporary for a scatter. `updates.py` may drop that copy."""
        if term not in self._homes or not isinstance(source := term.operands[0].head, Input):
            return False
        return self.temporaries.get(self.arguments[source.position]) is self.buffers(term)[0]

    def buffers(self, term: Term, parts: int = 0) -> tuple[Buffer, ...]:
        """Where later kernels find `term`, which has so many `parts` if it is a partial reduction."""
        if isinstance(term.head, Input):
            return (self.arguments[term.head.position],)
        term = self._homes.get(term, term)
        for store in self.outputs.get(term, ()):
            if store.buffers[0].role != "faults":
                return store.buffers
        if (term, parts) not in self._scratch:
            shape = (parts, *term.shape[1:]) if parts else term.shape
            order = sorted(range(len(shape)), key=lambda axis: -self._orders[term][axis])
            strides = tuple(product(shape[a] for a in order[order.index(axis) + 1 :]) for axis in range(len(shape)))
            name = "partial" if parts else "scratch"
            self._scratch[term, parts] = tuple(Buffer(name, "scratch", d, shape, strides) for d in term.type.dtypes)
        return self._scratch[term, parts]

    def _require(self, store: Store) -> None:
        if 0 not in store.term.shape:
            self.outputs.setdefault(store.term, []).append(store)

    def _view(self, term: Term) -> Result | None:
        """`term` as a strided view of an argument, if it is one. An argument itself is copied: it has no view op."""
        match term.head, [operand.head for operand in term.operands]:
            case View(mapping), [Input(position, scalar=False)] if 0 not in term.shape:
                if (buffer := self.arguments[position]) in self.temporaries:
                    return None
                loops = _loops_over(term)
                place = flatten(mapping([0 if loop.extent == 1 else loop.expr for loop in loops]), buffer.strides)
                found = strides_in(place)
                strides = tuple(stride for loop in loops if (stride := found.get(loop, 0)) is not None)
                offset = substitute(place, dict.fromkeys(loops, 0))
                if len(strides) == len(loops) and all(map(is_nonnegative, (*strides, *buffer.strides))):
                    return Result(buffer, term.shape, strides, offset)
        return None

    def _natural_strides(self, term: Term) -> tuple[float, ...]:
        """Numbers that order the axes as the data they come from lies in memory; infinite where it has no say."""
        nowhere = float("inf")
        known = [self._orders[operand] for operand in term.operands]
        match term.head:
            case Input(position):
                return tuple(abs(typical(stride)) or nowhere for stride in self.arguments[position].strides)
            case View(mapping) | Select(then=mapping):
                loops = _loops_over(term)
                weights = [0 if stride == nowhere else int(stride) for stride in known[0]]
                place = flatten(mapping([loop.expr for loop in loops]), weights)
                found = strides_in(place)
                strides = [found.get(loop, 0) for loop in loops]
                if None not in strides and (isinstance(term.head, View) or any(strides)):
                    return tuple(abs(typical(stride or 0)) or nowhere for stride in strides)
            case Reduce(axes=axes, parts=parts):
                kept = tuple(stride for axis, stride in enumerate(known[0]) if axis not in axes)
                return kept if parts is None else (nowhere, *kept)
            case _ if known and all(operand.shape == term.shape for operand in term.operands):
                return min(known, key=lambda strides: strides.count(nowhere))
        return tuple(typical(stride) for stride in row_major(term.shape))


def _loops_over(term: Term) -> list[Loop]:
    return [Loop(f"axis{axis}", extent) for axis, extent in enumerate(term.shape)]
