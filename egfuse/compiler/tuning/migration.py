"""Turns the plan of a version 1 tuning file, which holds sentences, into the fields of version 2.

Version 1 has no keys of neighbourhoods and kernels, so a plan applies only to the whole fusion that it was made for.
Its "tiled" loops are the parallel loops, and its "owned" loops the reduction loops.

>>> _rewrite("reduce_in_parts for [256] over [0]")
{'neighbourhood': '', 'rule': 'reduce_in_parts', 'shape': ['256'], 'axes': [0]}
"""

import re
import reprlib
from typing import Any

from egfuse.extract.decisions import EVERYWHERE
from egfuse.graph.serialization.records import Record
from egfuse.support.errors import Error

_COUNT, _TEXT = "[0-9]{1,9}", "[^;]{1,4000}"
_REWRITE = re.compile(rf"(.*) for \[([^]]*)\](?: over \[({_COUNT}(?:, {_COUNT})*)\])?")
_SCHEDULE = re.compile(
    rf"tiles (?P<parallel_extents>{_TEXT}), owns (?P<reduction_extents>{_TEXT})"
    rf"; (?P<blocks>[^;]{{1,4000}}?) (?P<persistent>persistent )?blocks of (?P<teams>{_COUNT}) x "
    rf"(?P<team_threads>{_COUNT}) threads"
    rf"; vectors of (?P<vector>{_COUNT}) along the (?:(?P<across_rows>tiled)|owned) loops(?P<peeled>, ends peeled)?"
    rf"; (?P<chunks>{_TEXT}) x (?P<unroll>{_COUNT}) steps"
    rf"(?:; runs of (?P<run>{_COUNT}))?"
    r"(?P<staged>; staged through shared memory(?P<aligned_stores>, stores aligned)?)?"
    r"(?P<spans>; rows staged as one span)?"
    rf"(?:; clusters of (?P<cluster>{_COUNT}))?"
    rf"(?:; (?P<parts>{_TEXT}) parts)?"
    r"(?:; held in (?P<hold>registers|shared)(?: memory)?)?"
    rf"(?:; (?P<strips>{_COUNT}) strips)?"
    r"(?P<keeps>; costly values kept in scratch)?"
    rf"(?:; prefetching (?P<prefetch>{_COUNT}))?"
    rf"(?:; loops (?P<loop_order>{_TEXT}))?"
)


def plan_of_version_1(given: Any) -> dict[str, Any]:
    with Record.at("plan", given) as plan:
        rewrites = [_rewrite(text) for text in plan.each("rewrites", str)]
        kernels = [_kernel(*item) for item in plan.entries("kernels")]
        return {"neighbourhoods": [], "rewrites": rewrites, "terms": plan.get("terms", str), "kernels": kernels}


def _rewrite(text: str) -> dict[str, Any]:
    rule, shape, axes = found.groups() if (found := _REWRITE.fullmatch(text)) else (text, "", "")
    extents = re.split(r", (?![^(]*\))", shape) if shape else []  # but for the comma in a `min(a, b)`
    return {"neighbourhood": EVERYWHERE, "rule": rule, "shape": extents, "axes": _integers(axes or "")}


def _kernel(place: str, given: Any) -> dict[str, Any]:
    with Record.at(place, given) as kernel:
        words = (text := kernel.get("computes", str)).split()
        if not all(re.fullmatch(rf"{_COUNT}\*?", word) for word in words):
            raise Error(f"'computes' must list positions, and is {reprlib.repr(text)}")
        recomputed = [int(word[:-1]) for word in words if word.endswith("*")]
        schedule = _schedule(kernel.get("schedule", str))
        return {"key": "", "computes": _integers(text), "recomputed": recomputed, "schedule": schedule}


def _schedule(text: str) -> dict[str, Any]:
    """A sentence that names no schedule is kept as it is, and matches none."""
    if (found := _SCHEDULE.fullmatch(text)) is None:
        return {"text": text}
    return {name: _field(name, value) for name, value in found.groupdict().items() if value is not None}


def _field(name: str, text: str) -> Any:
    match name:
        case "parallel_extents" | "reduction_extents":
            return [] if text == "nothing" else text.split(" x ")
        case "loop_order":
            return text.split(", ")
        case "blocks" | "chunks" | "parts" | "hold":
            return text
    return int(text) if text.isdigit() else True


def _integers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall("[0-9]+", text)]
