"""Counts the instructions that a GPU thread issues for one tile, apart from its loads and stores."""

import math

from egfuse.extract.loops.body import Scalar
from egfuse.extract.loops.nest import Nest
from egfuse.extract.loops.op_costs import instructions, prefix_words, state_words
from egfuse.extract.loops.switches import borders_crossed
from egfuse.extract.machines.description import Machine
from egfuse.extract.schedule.simt.schedule import SimtSchedule
from egfuse.ir.index import Loop, typical
from egfuse.support.lazy import cached_on_first


def sweep_instructions(nest: Nest, s: SimtSchedule, m: Machine) -> tuple[float, float]:
    """Those that it runs, and how many there are in the code."""
    loops = s.parallel if s.columns else s.reduction
    per_step, once = _arithmetic(nest, s.columns, s.vector, s.hold == "registers")
    sweeps = 1 if s.hold == "registers" else len(nest.sweeps)
    pieces = s.vector // math.gcd(s.vector, typical(loops[-1].extent)) if len(loops) > 1 else 1
    per_step += sweeps * (m.loop_instructions + _unflattening(s.reduction, m) * (1 if s.columns else pieces))
    once += _unflattening(s.parallel, m) * (pieces if s.columns else 1)
    if s.peel is not None:
        once += s.end_turns * (per_step / s.vector + m.end_instructions * len(nest.accesses))
    if s.columns:
        per_step += sum(map(state_words, nest.body.carried)) * m.shuffle_instructions * math.log2(s.teams)
    per_step += m.staged_instructions * s.staged + m.skew_instructions * (s.skew is not None)
    if nest.reduction_size % s.chunk and s.peel is None:  # the steps are masked, or in a sweep of one chunk the last
        masked = 1 if s.chunks != 1 or s.persistent else 1 / s.unroll
        per_step += masked * m.mask_instructions * (len(nest.accesses) + s.vector * len(nest.body.combines))

    later_stages = sum(len(combine.operands) - 1 for combine in nest.body.combines) * s.parallel_width
    merges = m.merge_instructions * len(nest.body.combines) + m.stage_instructions * later_stages
    per_chunk = s.unroll * per_step + m.loop_instructions * sweeps + merges
    if nest.body.prefixes:
        crossing = _scan_instructions(nest, s, m)
        per_chunk, once = per_chunk + s.runs * crossing, once + s.end_turns * crossing * (s.peel is not None)
    code = once + per_chunk
    for switch in nest.body.switches:
        run, written = _switch_instructions(switch, nest, s, m)
        per_chunk, code = per_chunk + run, code + written
    return once + typical(s.chunks) * per_chunk, code


@cached_on_first
def _arithmetic(nest: Nest, columns: bool, vector: int, is_held: bool) -> tuple[float, float]:
    """The instructions of the body's own ops: for each step, and once for a tile."""
    loops = nest.parallel if columns else nest.reduction
    whole_vectors = loops and typical(loops[-1].extent) % vector == 0
    along = frozenset(loops[-1:] if whole_vectors else loops)
    per_step = once = 0.0
    for depends, (held, again) in nest.work.items():
        cost = (held if is_held else again) * (vector if depends & along else 1)
        per_step, once = (per_step + cost, once) if depends & nest.reduction_set else (per_step, once + cost)
    return per_step, once


def _switch_instructions(scalar: Scalar, nest: Nest, s: SimtSchedule, m: Machine) -> tuple[float, float]:
    """What a switch adds to a chunk: to the instructions that are run, and to those in the code."""
    switch, lanes = scalar.switch, s.lanes(m.warp)
    straddling, times = s.straddling(switch), 1 if s.hold == "registers" else max(1, nest.uses[scalar])
    if s.is_decided(switch) and not straddling:
        return 0, 0
    search, element = m.branch_instructions * math.log2(len(scalar.operands)), instructions(scalar)
    piece = s.unroll * (element * s.vector + m.piece_instructions)
    # A warp runs each piece that one of its threads has.
    others = borders_crossed(switch, s.reduction, lanes * s.reduction_width * s.run)
    others = min(m.warp, others + borders_crossed(switch, s.parallel, m.warp // lanes * s.parallel_width))
    singly = (
        min(1, straddling * m.warp) * s.unroll * s.vector * (search + element + m.piece_instructions + 2 * s.vector)
    )
    searches = s.searches(switch, s.team_size)
    code = len(scalar.operands) * (piece * (2 if straddling else 1) + searches * m.branch_instructions)
    return times * (searches * search + others * (piece + searches * m.branch_instructions) + singly), times * code


def _scan_instructions(nest: Nest, s: SimtSchedule, m: Machine) -> float:
    """To scan the totals of one run of each thread across the team."""
    shuffles, warps = s.exchanges(m.warp)
    total = 0.0
    for prefix in nest.body.prefixes:
        join, words = instructions(prefix) / 2, prefix_words(prefix)
        # Where the warps' totals are scanned once, a thread does a share of that, and reads two states.
        totals = 2 + warps / s.team_size if s.scans_totals_once(m.warp) else warps * (warps > 1)
        across = shuffles * 2 * (join + words) + totals * (join + 1.5 * words) + 2 * join
        total += across * (1 if s.hold == "registers" else nest.uses[prefix])
    return total * s.parallel_width * (s.team_size > 1)


def exchange_instructions(nest: Nest, s: SimtSchedule, m: Machine) -> float:
    """To fold the states of a team's threads."""
    shuffles, warps = s.exchanges(m.warp)
    each: float = (m.shuffle_instructions * shuffles + (s.columns and warps > 1)) * s.parallel_width
    table, row, message = m.column_exchange_instructions if s.columns else m.row_exchange_instructions
    each += (table + row * warps) * (warps > 1) + message * (s.cluster - 1)
    return each * nest.state_words


def _unflattening(loops: tuple[Loop, ...], m: Machine) -> float:
    constant = sum(isinstance(loop.extent, int) for loop in loops[1:])
    return constant * m.constant_division_instructions + (len(loops[1:]) - constant) * m.division_instructions
