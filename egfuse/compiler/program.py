"""A compiled fusion: it finds, for each call, the specialization that fits the arguments."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from egfuse.compiler.options import Options
from egfuse.explanation import Explanation
from egfuse.graph.fusion import Fusion
from egfuse.graph.sizes import require_count
from egfuse.graph.specialization import Layout, Specialization, bind, declared_layouts
from egfuse.ir.extents import names_in
from egfuse.ir.index import Symbol
from egfuse.ir.terms import Input
from egfuse.runtime import destinations, driver
from egfuse.runtime.arguments import Operand, Placement, placement_of
from egfuse.runtime.arrays import DLPACK
from egfuse.runtime.arrays.library import device_name
from egfuse.runtime.calls import MISS, miss, prepare
from egfuse.runtime.executable import Executable, Kernel
from egfuse.runtime.forks import holding_off_forks
from egfuse.runtime.launchers import Call
from egfuse.runtime.launchers.cuda import synchronize
from egfuse.runtime.memo import Memo
from egfuse.runtime.targets import Target, default_target_name, target_named
from egfuse.support.errors import Error

if TYPE_CHECKING:
    from egfuse.extract.plan import Plan

__all__ = ["Program", "Request", "symbols_of", "synchronize"]

_MOST_CONTEXTS = 16  # for which one kind of call stays prepared


@dataclass(frozen=True)
class Request:
    """One way to compile a fusion."""

    specialization: Specialization
    target: Target
    row_major: bool = False  # every output gets a dense buffer of its own: for arrays that have no views or strides
    updates_out: bool = False  # the `out=` arrays are updated arguments, which a failed check leaves unchanged


class Stages(Protocol):
    """What a program needs from its `Pipeline`."""

    @property
    def fusion(self) -> Fusion: ...
    @property
    def options(self) -> Options: ...
    def plan(self, request: Request) -> Plan: ...
    def executable(self, request: Request) -> Executable: ...
    def explanation(self, request: Request, executable: Executable) -> Explanation: ...


def symbols_of(fusion: Fusion) -> list[str]:
    return names_in(*(index for argument in fusion.arguments for index in (*argument.term.shape, *argument.strides)))


class Program:
    """Call it with an array or a number for each input. One output comes back bare, several as a tuple.

    `kernels`, `estimate_us` and `explain` describe the last call, or the declared inputs before the first call.
    """

    def __init__(self, stages: Stages) -> None:
        self._stages, self._options, self.fusion = stages, stages.options, stages.fusion
        self._inputs = [
            (f"argument {argument.name!r}", head)
            for argument in self.fusion.arguments
            if isinstance(head := argument.term.head, Input)
        ]
        self._executables: Memo[Request, Executable] = Memo(256)
        self._calls: Memo[Hashable, deque[tuple[Request, Call]]] = Memo(1024)  # one for each CUDA context
        self._warm: Call = miss  # the last call's function, which returns MISS for another kind of arguments
        self._warm_into: Call = miss  # the same for a call with `out=`, whose arrays it takes after the arguments
        self._shown: Request | None = None
        self._on_call: Callable[[Sequence[Layout]], object] | None = None  # called for each new kind of call

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        if out is not None:
            return self._call_into(arguments, out)
        results = self._warm(arguments)
        if results is not MISS:
            return results
        self._warm, results = self._call_anew(arguments)
        return results

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """In launch order. Each has a `source`, a `schedule`, an `estimate_us` and its `traffic_bytes`."""
        return self._executable(self._request_shown()).kernels

    @property
    def estimate_us(self) -> float:
        return sum(kernel.estimate_us for kernel in self.kernels)

    def explain(self) -> Explanation:
        """What was decided and why. Its `str` is a report."""
        request = self._request_shown()
        return self._stages.explanation(request, self._executable(request))

    def specialize(self, /, **sizes: int) -> Program:
        """A copy of this program whose `kernels` and `explain` describe these sizes."""
        specialization, _ = bind(self.fusion, declared_layouts(self.fusion, **sizes))
        return self._showing(Request(specialization, self._shown.target if self._shown else self._default_target()))

    def _for_arguments(self, arguments: Sequence[Any]) -> Program:
        """This program, compiled for these arguments without calling it."""
        operands = self._operands(arguments)
        placement = placement_of(operands, wants_gpu=False)
        request, _ = self._request(operands, placement)
        self._executable(request)
        return self._showing(request)

    def _showing(self, request: Request) -> Program:
        program = copy.copy(self)  # which shares all that has been compiled
        program._warm, program._warm_into, program._shown = miss, miss, request
        return program

    def _request_shown(self) -> Request:
        if self._shown is not None:
            return self._shown
        sizes = {name: Symbol(name).typical for name in symbols_of(self.fusion)}
        return Request(bind(self.fusion, declared_layouts(self.fusion, **sizes))[0], self._default_target())

    def _default_target(self) -> Target:
        return target_named(self._options.target or default_target_name())

    def _executable(self, request: Request) -> Executable:
        return self._executables.get(request) or self._executables.keep(request, self._stages.executable(request))

    def _operands(self, arguments: Sequence[Any]) -> list[Operand]:
        require_count(self.fusion, len(arguments))
        return [Operand(name, given, head.scalar) for (name, head), given in zip(self._inputs, arguments, strict=True)]

    def _request(
        self, operands: Sequence[Operand], placement: Placement, into: bool = False
    ) -> tuple[Request, dict[str, int]]:
        layouts = [operand.layout(head) for operand, (_, head) in zip(operands, self._inputs, strict=True)]
        specialization, sizes = bind(self.fusion, layouts)
        if self._on_call is not None:
            self._on_call(layouts)
        name = self._options.target or ("cpu" if placement.gpu is None else "cuda")
        target = target_named(name, placement.gpu, placement.stream)
        row_major = into or placement.mixed or placement.library is DLPACK
        return Request(specialization, target, row_major, into and bool(self.fusion.checks)), sizes

    def _placement(self, operands: Sequence[Operand]) -> Placement:
        target = self._options.target
        if self._options.compiles_only:
            raise Error(f"a program for target={target!r} is only compiled; to run one, use 'cuda' or 'sim'")
        if target == "cuda":
            driver.api()
        placement = placement_of(operands, wants_gpu=target == "cuda")
        if target is not None and (target == "cuda") != (placement.gpu is not None):
            raise Error(f"the program is for target={target!r}, but its arguments are on {device_name(placement.gpu)}")
        return placement

    def _call_anew(self, arguments: Sequence[Any]) -> tuple[Call, Any]:
        """Makes a call. Returns a function that repeats it for arguments of the same kind, and the results."""
        operands = destinations.without_overlap(self._operands(arguments), arguments, self.fusion.updates)
        self._warm_into = miss
        return self._run(operands)

    def _run(self, operands: Sequence[Operand], outputs: Sequence[Operand] = ()) -> tuple[Call, Any]:
        everything = (*operands, *outputs)
        key, values = tuple([each.key for each in everything]), tuple([each.value for each in everything])
        for request, call in tuple(self._calls.get(key, ())):
            self._shown = request
            if (results := call(values)) is not MISS:
                return call, results
        placement = self._placement(everything)
        request, sizes = self._request(operands, placement, bool(outputs))
        written = [*self.fusion.updates, *range(len(operands), len(everything))]
        with holding_off_forks():
            call = prepare(self._executable(request), sizes, operands, placement, outputs, written)
        self._calls.keep(key, deque(maxlen=_MOST_CONTEXTS)).append((request, call))
        self._shown = request
        if (results := call(values)) is MISS:
            raise Error("the shape or the memory of an argument changed during the call")
        return call, results

    def _call_into(self, arguments: Sequence[Any], out: Any) -> Any:
        if len(arguments) == len(self._inputs):
            results = self._warm_into((*arguments, *(out if isinstance(out, tuple | list) else (out,))))
            if results is not MISS:
                return results
        outputs = destinations.given(out, len(self.fusion.outputs))
        operands = destinations.without_overlap(self._operands(arguments), arguments, self.fusion.updates)
        self._warm = self._warm_into = miss
        if destinations.are_direct(outputs, operands):
            self._warm_into, _ = self._run(operands, outputs)
        else:
            temporaries = destinations.temporaries(outputs)
            if self.fusion.checks:  # a GPU reports a failed check too late to stop the copy back
                destinations.copy(outputs, temporaries)
            self._run(operands, temporaries)
            destinations.copy(temporaries, outputs)
        arrays = tuple(output.value for output in outputs)
        return arrays[0] if len(arrays) == 1 else arrays
