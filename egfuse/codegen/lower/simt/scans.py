"""Scans by a team of threads.

A thread has its elements in runs of neighbours, and at each step the team's runs lie side by side. It scans each of its
runs alone. The runs' totals are then scanned across the team: by shuffles in a warp, and through shared memory in a
block. So a team of 128 threads with vectors of 4 takes five shuffles for each vector, and one barrier for a chunk.
With vectors across the rows, each thread has many totals to scan, so the threads share that work, for one more barrier.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from egfuse.codegen import ir
from egfuse.codegen.lower import access
from egfuse.codegen.lower.access import contiguous
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.prefixes import Carry, Register, Scanner
from egfuse.codegen.lower.simt.places import Places
from egfuse.codegen.lower.slot import Slot
from egfuse.codegen.lower.states import State
from egfuse.codegen.lower.values import Values
from egfuse.extract.loops.body import Prefix, Scalar
from egfuse.extract.schedule.simt.schedule import SimtSchedule
from egfuse.ir.dtypes import int32
from egfuse.ir.index import Index, divide


class TeamScans:
    def __init__(self, context: Context, schedule: SimtSchedule, places: Places) -> None:
        self._context, self._builder, self._schedule, self._places = context, context.builder, schedule, places
        self._lanes = schedule.lanes(context.machine.warp)
        self._warps = schedule.team_size // self._lanes
        self._warp, self._lane = divide(places.member, self._lanes)  # both are counted within the team
        self._carries: dict[Scalar, Carry] = {}
        self.chunk: Index = 0  # that the next slots belong to

    def open(self, values: Values, scalars: Sequence[Scalar]) -> None:
        """Starts a sweep of several pieces, which must be visited in order, for the prefixes among `scalars`."""
        s = self._schedule
        for scalar in (scalar for scalar in scalars if isinstance(scalar.kind, Prefix)):
            scanner = Scanner(self._context, scalar)
            carry = Carry(scanner, s.parallel_width, s.chunks, partial(Register, self._context, scanner.name))
            carry.start(0, [values.tile.values[seed] for seed in scanner.seeds])
            self._carries[scalar] = carry

    def scan(self, values: Values, scalar: Scalar, slots: Sequence[Slot]) -> list[State]:
        """The state at each of the slots, which come in the order of the sweep. All threads must take part."""
        s, builder, scanner = self._schedule, self._builder, Scanner(self._context, scalar)
        given = []
        for slot in slots:
            state: State = [values.of(element, slot) for element in scanner.elements]
            if s.peel is not None:  # otherwise no element comes after one that is outside the loops
                state = scanner.choose(values.mask(slot, slot.in_reduction), state)
            given.append([builder.widen(value, slot.width) for value in state])
        if s.columns:
            length = s.run if s.team_size > 1 else len(slots)
            runs = [given[first : first + length] for first in range(0, len(slots), length)]
        else:
            runs = [[[builder.element(v, k) for v in state] for k in range(state[0].width)] for state in given]
        own = [scanner.running(run) for run in runs]

        befores, totals = self._across_team(scanner, [run[-1] for run in own])
        totals = scanner.running(totals)
        start: State | None = [values.tile.values[seed] for seed in scanner.seeds] or None
        if scalar in self._carries:
            start = self._carries[scalar].advance(0, totals[-1], self.chunk)
        found = []
        for number, (run, before) in enumerate(zip(own, befores, strict=True)):
            earlier = [state for state in (totals[number - 1] if number else None, before) if state]
            offset = scanner.join(start, scanner.running(earlier)[-1]) if earlier else start
            found.append([scanner.join(offset, state) for state in run])
        if s.columns:
            return [state for run in found for state in run]
        return [[builder.pack([(v, 0) for v in field]) for field in zip(*run, strict=True)] for run in found]

    def _across_team(self, scanner: Scanner, own: list[State]) -> tuple[list[State | None], list[State]]:
        """For each state: that of the threads before this one, and that of the whole team."""
        s, member = self._schedule, self._places.member
        befores: list[State | None] = [None] * len(own)
        totals = list(own)
        for step in range(self._lanes.bit_length() - 1):
            is_later = self._context.indices.test(member // (1 << step) % 2 - 1)
            for n, total in enumerate(totals):
                other: State = [self._shuffled(value, (s.teams if s.columns else 1) << step) for value in total]
                before = befores[n]
                befores[n] = scanner.choose(is_later, scanner.join(other, before) if before else other, before)
                if not scanner.commutes:
                    other, total = scanner.choose(is_later, other, total), scanner.choose(is_later, total, other)
                totals[n] = scanner.join(other, total)
        if self._lanes == s.team_size:
            return befores, totals
        across_warps = self._by_rows if s.scans_totals_once(self._context.machine.warp) else self._by_all
        for n, (earlier, whole) in enumerate(across_warps(scanner, totals)):
            before = befores[n]
            befores[n], totals[n] = scanner.join(earlier, before) if before else earlier, whole
        return befores, totals

    def _shuffled(self, value: ir.Operand, distance: int) -> ir.Operand:
        builder = self._builder
        word = builder.convert(value, int32) if value.dtype.itemsize < 4 else value
        return builder.convert(builder.shuffle(word, distance), value.dtype)

    def _by_all(self, scanner: Scanner, totals: Sequence[State]) -> Iterator[tuple[State, State]]:
        """For each of a warp's totals: the state of the warps before it, and that of all. Each thread reads all."""
        s, member = self._schedule, self._places.member

        def cell(number: int, warp: Index, is_made: Index = 0) -> access.Vector:
            start = (number * self._warps + warp) * s.teams + self._places.team
            return contiguous(start * s.parallel_width, s.parallel_width, (is_made,))

        tables = self._tables(totals[0], len(totals) * self._warps * s.tile)
        if s.chunks != 1:  # the last chunk's totals may still be read
            self._builder.emit(ir.Barrier())
        self._store(tables, [cell(n, self._warp, -self._lane) for n in range(len(totals))], totals)
        self._builder.emit(ir.Barrier())
        for warps in [self._load(tables, [cell(n, warp) for warp in range(self._warps)]) for n in range(len(totals))]:
            running, earlier = scanner.running(warps), scanner.identity()
            for warp, state in enumerate(running[:-1], 1):
                earlier = scanner.choose(self._context.indices.test(member - warp * self._lanes), state, earlier)
            yield earlier, running[-1]

    def _by_rows(self, scanner: Scanner, totals: Sequence[State]) -> Iterator[tuple[State, State]]:
        """The same for vectors across the rows. One thread scans each element, and the others read just two states."""
        context, s, count = self._context, self._schedule, len(totals) * self._schedule.tile

        def cells(warp: Index, is_made: Index = 0) -> list[access.Vector]:
            start = warp * count + self._places.team * s.vector
            return [contiguous(start + n * s.tile, s.vector, (is_made,)) for n in range(len(totals))]

        given, scanned = (self._tables(totals[0], warps * count) for warps in (self._warps, self._warps + 1))
        self._store(given, cells(self._warp, -self._lane), totals)
        self._builder.emit(ir.Barrier())
        for first in range(0, count, s.threads):
            own = [contiguous(warp * count + first + context.thread, 1) for warp in range(self._warps + 1)]
            with self._builder.when(context.indices.test(count - 1 - first - context.thread)):
                self._store(scanned, own, [scanner.identity(), *scanner.running(self._load(given, own[:-1]))])
        self._builder.emit(ir.Barrier())
        return zip(self._load(scanned, cells(self._warp)), self._load(scanned, cells(self._warps)), strict=True)

    def _tables(self, state: State, size: int) -> list[ir.Shared]:
        return [self._context.allocate("totals", value.dtype, size) for value in state]

    def _store(self, tables: Sequence[ir.Shared], cells: Sequence[access.Vector], states: Sequence[State]) -> None:
        for table, field in zip(tables, zip(*states, strict=True), strict=True):
            access.store(self._context, table, cells, field)

    def _load(self, tables: Sequence[ir.Shared], cells: Sequence[access.Vector]) -> list[State]:
        return list(zip(*(access.load(self._context, table, cells) for table in tables), strict=True))
