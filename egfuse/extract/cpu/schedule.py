"""A schedule for one core, and the values that it keeps in scratch memory between passes."""

from dataclasses import dataclass

from egfuse.extract.body import Apply, Combine, Convert, Pick, Position, Read, Scalar, Test, cone
from egfuse.extract.loops import size_of, strides_in
from egfuse.extract.nest import NARROW_MATH, Access, Nest
from egfuse.extract.schedule import Schedule
from egfuse.graph.dtypes import bfloat16, float16
from egfuse.graph.index import Index, Loop, ceil_divide, variables
from egfuse.graph.lazy import cached_property
from egfuse.graph.monoids import MONOIDS
from egfuse.graph.ops import OPS

SOFTWARE_MATH = 2.8  # instructions, for each that a GPU with its special function unit needs
SHORT_ROW = 32  # elements: vectors may be better off across such rows than along them
WORTH_KEEPING = 4  # instructions: a value that takes fewer is computed again


@dataclass(frozen=True)
class CoreSchedule(Schedule):
    """Vectors run along one loop, and the last steps back so that it ends with the loop. No access needs a mask.

    Parts take stretches of the sweep: of its outer loops if it `has_outer_loops`, and otherwise of its chunks.
    """

    strips: int = 1  # in columns: vectors of a tile, which take turns at each chunk so that memory is read in long runs
    keeps: bool = False  # costly values wait for a later pass in scratch memory
    ahead: int = 0  # if not 0, memory is asked for so many tiles early; in columns, so many chunks

    @property
    def along(self) -> Loop | None:
        loops = self.tiled if self.columns else self.owned
        return loops[-1] if loops else None

    @property
    def has_outer_loops(self) -> bool:
        return len(self.owned) > 1 and not self.columns

    @property
    def outer(self) -> Index:
        return size_of(self.owned[:-1]) if self.has_outer_loops else 1

    @property
    def length(self) -> Index:
        """Of the part of the sweep that is cut into chunks."""
        return size_of(self.owned[-1:] if self.has_outer_loops else self.owned)

    @property
    def steps(self) -> Index:
        """In that length."""
        return ceil_divide(self.length, 1 if self.columns else self.vector)

    @property
    def tile(self) -> int:
        return self.strips * self.vector if self.columns else 1

    @cached_property
    def tiles(self) -> Index:
        return size_of(self.tiled[:-1]) * ceil_divide(size_of(self.tiled[-1:]), self.tile)

    def __str__(self) -> str:
        facts = [f"{self.strips} strips"] * (self.strips > 1) + ["costly values kept in scratch"] * self.keeps
        facts += [f"prefetching {self.ahead}"] * bool(self.ahead)
        return "; ".join([super().__str__(), *facts])


@dataclass(frozen=True)
class Sweep:
    computed: list[Scalar]  # at each step
    fetched: list[Scalar]  # from scratch memory


def sweeps_of(nest: Nest, along: Loop | None, keeps: bool) -> list[Sweep]:
    """One for each pass."""
    prices: dict[Scalar, float] = {}
    for scalar in nest.uses:
        is_gathered = isinstance(scalar.kind, Read) and strides_in(scalar.kind.offset).get(along, 1) != 1  # type: ignore[arg-type]
        own = WORTH_KEEPING if is_gathered else instructions(scalar)
        prices[scalar] = min(WORTH_KEEPING, own + sum(prices.get(operand, 0) for operand in scalar.operands))
    found, ready = [], set[Scalar]()
    for step in nest.passes:
        roots = [*(w.value for w in step.writes), *(o for c in (*step.combines, *step.carried) for o in c.operands)]
        needed = [s for s in cone(roots, lambda s: s in ready or s not in prices) if s in prices]
        found.append(Sweep([s for s in needed if s not in ready], [s for s in needed if s in ready]))
        ready.update(s for s in needed if keeps and along in s.loops and prices[s] == WORTH_KEEPING)
    return found


def prefetched(nest: Nest, columns: bool) -> list[Access]:
    """The large accesses that run along the vectors."""
    large = (
        a for a in nest.accesses if a.is_streamed and a.tiled.moves and (a.tiled if columns else a.owned).stride == 1
    )
    plain = (a for a in large if not (a.is_partial or (a.scalar and a.scalar.read.guards)))
    return [a for a in plain if not any(isinstance(variable, Pick) for variable in variables(a.offset))]


def instructions(scalar: Scalar) -> float:
    """For one register of float32 elements, apart from memory accesses. They were counted in code for AVX2."""
    match scalar.kind:
        case Apply(op, accuracy):
            cost = OPS[op].cost * (SOFTWARE_MATH if OPS[op].cost > 2 else 1)
            cost *= NARROW_MATH if accuracy == "narrow" and OPS[op].cost > 5 else 1
            return cost * max(1, scalar.operands[-1].dtype.itemsize // 4)
        case Combine(monoid):
            return {"max": 2, "min": 2, "exp_sum": 15}.get(monoid, MONOIDS[monoid].cost)
        case Convert():
            return {bfloat16: 8, float16: 1}.get(scalar.dtype, 16 if scalar.dtype.is_narrow else 2)
        case Position() | Test():
            return 3
    return 0
