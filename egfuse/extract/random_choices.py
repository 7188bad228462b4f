"""Random choices in place of the cost model's, to test that every choice gives the right result."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RandomChoices:
    seed: int
    terms: bool = False  # any acyclic choice of e-nodes
    schedules: bool = False  # any legal kernel boundaries and schedules
