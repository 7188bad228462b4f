"""Passes indices into shared memory, and loop counters, through inline PTX, so LLVM cannot tell how they change.

A shared address is then the start of its array plus an opaque value. LLVM can make no induction variable of that, so no
loop changes a register that holds one: see `runtime/compilers/stale_addresses.py`. The counters need not be hidden for
this, but ptxas makes shorter loops if they are. It sees through the copies.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from egfuse.codegen import ir
from egfuse.codegen.legalize.assembly import Effect, Input, Instruction, Statement, assigned


def with_hidden_indices(body: Sequence[ir.Statement]) -> tuple[ir.Statement, ...]:
    """`body` is legalized, so only its effects have addresses."""
    return _Hider(body).block(body)


def _shared_index(item: Input) -> ir.Value | None:
    if isinstance(item, ir.Address) and isinstance(item.memory, ir.Shared) and isinstance(item.index, ir.Value):
        return item.index
    return None


def _opaque_copy(result: ir.Value, source: ir.Value) -> Instruction:
    return Instruction(result, f"hidden_{source.dtype}", f"mov.b{8 * source.dtype.itemsize} %0, %1;", (source,))


class _Hider:
    """An index is copied where it is defined, so an address that is the same in all of a loop can still be hoisted.
    A parameter and a variable are copied at each access."""

    def __init__(self, body: Sequence[ir.Statement]) -> None:
        statements: list[Statement] = list(ir.walk(body))
        indices = {_shared_index(item) for each in statements if isinstance(each, Effect) for item in each.inputs}
        self._unchanging = indices - {None, *map(assigned, statements)}
        self._copies: dict[ir.Value, ir.Value] = {}
        self._numbers = itertools.count(1)

    def block(self, body: Sequence[ir.Statement]) -> tuple[Any, ...]:
        return tuple(each for statement in body for each in self._hidden(statement))

    def _hidden(self, statement: Statement) -> Iterator[Statement]:
        match statement:
            case ir.For(counter, count, body):
                own = replace(counter, name=f"{counter.name}_own")
                self._copies[counter] = counter
                inner: tuple[Any, ...] = (_opaque_copy(counter, own), *self.block(body))
                statement = ir.For(own, count, inner)
            case ir.If(_, body):
                statement = replace(statement, body=self.block(body))
            case ir.Roles(roles):
                statement = replace(statement, roles=tuple(replace(r, body=self.block(r.body)) for r in roles))
            case Effect():
                inputs = list(statement.inputs)
                for position, item in enumerate(inputs):
                    if isinstance(item, ir.Address) and (index := _shared_index(item)):
                        if (hidden := self._copies.get(index)) is None:
                            yield (copy := self._copy(index))
                            hidden = copy.result
                        inputs[position] = replace(item, index=hidden)
                statement = replace(statement, inputs=tuple(inputs))
        yield statement
        if (result := getattr(statement, "result", None)) and result in self._unchanging:
            yield (copy := self._copy(result))
            self._copies[result] = copy.result

    def _copy(self, index: ir.Value) -> Instruction:
        return _opaque_copy(replace(index, name=f"{index.name}_hidden{next(self._numbers)}"), index)
