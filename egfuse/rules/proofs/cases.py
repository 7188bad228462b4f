"""A proof goes case by case over what is finite, such as dtypes, and leaves all that is not to the solver."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from egfuse.ir.dtypes import DTYPES, DType, float8_e4m3fn, float32
from egfuse.rules.proofs.arithmetic import Arithmetic, Reals
from egfuse.rules.proofs.theory import Theory

Choose: TypeAlias = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class Case:
    theory: Theory
    claim: Any  # that the two sides are equal, at an index of which nothing is known
    dtypes: frozenset[DType]
    shapes: str


def choices() -> Iterator[Choose]:
    """One chooser for each way through a function that makes choices. Run the function on each before the next.

    >>> [(choose("ab"), choose("xy")) for choose in choices()]
    [('a', 'x'), ('a', 'y'), ('b', 'x'), ('b', 'y')]
    """
    pending: list[list[int]] = [[]]
    while pending:
        path, taken = pending.pop(), list[int]()

        def choose(options: Sequence[Any], path: list[int] = path, taken: list[int] = taken) -> Any:
            if len(taken) >= len(path):
                pending.extend([*taken, other] for other in range(len(options) - 1, 0, -1))
            taken.append(path[len(taken)] if len(taken) < len(path) else 0)
            return options[taken[-1]]

        yield choose


def dtypes_of(arithmetic: Arithmetic) -> list[DType]:
    """float32 is first, for the plainest counterexample."""
    known = [dtype for dtype in DTYPES.values() if isinstance(arithmetic, Reals) or dtype is not float8_e4m3fn]
    return sorted(known, key=lambda dtype: dtype is not float32)
