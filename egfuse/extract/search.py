"""Ranks the schedules of a body by the cost model."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from egfuse.extract import listing
from egfuse.extract.body import Body
from egfuse.extract.cost import Estimate, estimate, floor_us
from egfuse.extract.cpu import cost as cpu_cost
from egfuse.extract.cpu import search as cpu
from egfuse.extract.machine import Machine
from egfuse.extract.nest import Nest
from egfuse.extract.occupancy import occupancy
from egfuse.extract.schedule import Schedule
from egfuse.graph.lazy import cached_property

NEAR_FLOOR = 1.12
ROUGH_TRIALS = 120


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    estimate: Estimate


class Search:
    """The schedules of one body."""

    def __init__(self, body: Body, machine: Machine) -> None:
        self._body, self._machine = body, machine
        self._nests = listing.nests_of(body)
        self._found: list[Candidate] = []
        self._rest: Iterator[Candidate]
        if not machine.is_gpu:
            found = (Candidate(*pair) for nest in self._nests for pair in cpu.candidates(nest, machine))
            self._found, self._rest = list(found), iter(())  # they are few, so all are costed
            return
        # Neighbours in the list are alike, so a good one turns up sooner if they are taken far apart.
        bases = [
            (nest, base)
            for nest in self._nests
            for base in (*listing.bases(nest, machine), *listing.spanned(nest, machine))
        ]
        self._rest = (c for start in range(13) for nest, base in bases[start::13] for c in self._candidates(nest, base))

    @cached_property
    def floor_us(self) -> float:
        return floor_us(self._nests[0], self._machine)

    @cached_property
    def rough_us(self) -> float:
        """The floor, as soon as some schedule is found near it; else the best of a sample. Infinite if none fits."""
        floor = self.floor_us
        for candidate in islice(self._rest, ROUGH_TRIALS):
            self._found.append(candidate)
            if candidate.estimate.us <= NEAR_FLOOR * floor + 2 * self._machine.launch_us:
                return floor
        return min((candidate.estimate.us for candidate in self._found), default=math.inf)

    @cached_property
    def sampled(self) -> Candidate:
        """The best of those that `rough_us` looked at."""
        self.rough_us  # noqa: B018 - it draws the sample
        return min(self._found, key=lambda candidate: candidate.estimate.us)

    @cached_property
    def ranked(self) -> list[Candidate]:
        """All that fit the machine, the cheapest first."""
        self.rough_us  # noqa: B018 - it must have its turn at the candidates first
        return sorted([*self._found, *self._rest], key=lambda candidate: candidate.estimate.us)

    @cached_property
    def named(self) -> dict[str, Candidate]:
        """`ranked`, each under its text, and under the order of its loops too where the text alone is not enough."""
        texts = [str(candidate.schedule) for candidate in self.ranked]
        orders = [", ".join(loop.name for loop in (*c.schedule.tiled, *c.schedule.owned)) for c in self.ranked]
        counts = Counter(text for text, _ in dict.fromkeys(zip(texts, orders, strict=True)))
        named: dict[str, Candidate] = {}
        for text, order, candidate in zip(texts, orders, self.ranked, strict=True):
            named.setdefault(text if counts[text] == 1 else f"{text}; loops {order}", candidate)
        return named

    def name(self, schedule: Schedule) -> str:
        return next((name for name, candidate in self.named.items() if candidate.schedule == schedule), "")

    def estimator(self, candidate: Candidate) -> Callable[[Machine], float]:
        """Its time on a machine of the same limits and other rates, which is how rates are fitted."""
        s = candidate.schedule
        nest = next(nest for nest in self._nests if (nest.tiled, nest.owned) == (s.tiled, s.owned))
        if not self._machine.is_gpu:
            return lambda machine: cpu_cost.estimate_any(nest, s, machine).us
        return lambda machine: estimate(nest, s, candidate.estimate.room, machine).us

    def _candidates(self, nest: Nest, base: Schedule) -> Iterator[Candidate]:
        body, machine = self._body, self._machine
        for swept in [base] if base.spans else listing.sweeps(nest, machine, base):
            if (room := occupancy(nest, swept, machine)) is not None:
                is_partial = body.carried or (body.combines and body.is_divisible)
                slots = machine.multiprocessors * room.resident
                for schedule in listing.shared_out(nest, swept, slots) if is_partial else [swept]:
                    yield Candidate(schedule, estimate(nest, schedule, room, machine))
