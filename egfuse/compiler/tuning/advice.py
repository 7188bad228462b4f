"""How a tuning file steers one compilation.

The fusion's own entry decides the whole plan. Without one, the entries of other fusions decide those neighbourhoods and
kernels that they have in common with it. The cost model decides the rest.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from egfuse.compiler.tuning.entries import Entry, Key, Tuning, digest, merit
from egfuse.extract.decisions import Fields, LocalDecisions

if TYPE_CHECKING:
    from egfuse.extract.graph_variant import GraphVariant
    from egfuse.extract.planner import Planner


@dataclass
class Advice:
    tuning: Tuning
    key: Key | None = None  # None if the file has no entries
    entry: Entry | None = None
    is_stale: bool = False  # `choose` has found that the entry's plan is not on offer

    @property
    def fingerprint(self) -> str:
        """Tells this advice from any that could give another plan."""
        if self.entry is not None:
            return repr(self.entry.plan)
        return _local_digest(self.tuning, self.key.setting) if self.key else ""

    def choose(self, planner: Planner) -> GraphVariant:
        from egfuse.extract.loops.body import Refusal

        if self.entry is None:
            return planner.cheapest(self.key and local_decisions(self.tuning, self.key.setting))
        try:
            return planner.exactly(self.entry.plan)
        except Refusal as refusal:
            self.is_stale = True
            self.tuning.skip(self.entry, str(refusal))
            return planner.cheapest()


@lru_cache(maxsize=16)
def local_decisions(tuning: Tuning, setting: Key) -> LocalDecisions:
    """The decisions of all entries that gained, for one machine and options. The greater gain wins."""
    rewrites, schedules = {}, dict[str, Fields]()
    for entry in sorted(tuning.entries.values(), key=merit):
        if entry.tuned_us < entry.default_us and not setting.differences(entry.key):
            plan = entry.plan
            for place in plan.neighbourhoods:
                rewrites[place] = tuple(r for r in plan.rewrites if r.reductions.neighbourhood == place)
            schedules |= {kernel.key: kernel.schedule for kernel in plan.kernels if kernel.key}
    return LocalDecisions(rewrites, schedules)


@lru_cache(maxsize=16)
def _local_digest(tuning: Tuning, setting: Key) -> str:
    return digest(repr(local_decisions(tuning, setting)))
