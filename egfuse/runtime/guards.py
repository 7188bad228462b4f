"""The first lines of a prepared call. They return `MISS` unless the arguments are like those it was prepared for.

They leave argument `n` in the variable `a{n}`, and its address, if it is an array, in `p{n}`.
"""

from collections.abc import Collection, Iterator, Sequence

from egfuse.runtime.arguments import ALIGNMENT, Operand
from egfuse.runtime.arrays.library import Library, NativeLibrary
from egfuse.runtime.destinations import Overlaps
from egfuse.runtime.source import Source


def guard_arguments(source: Source, operands: Sequence[Operand], library: Library) -> None:
    """Tests types, signatures and alignments. `library` is that of the results, and usually of every array."""
    source.add("try:", f"    ({''.join(f'a{n}, ' for n in range(len(operands)))}) = arguments")
    own = [n for n, operand in enumerate(operands) if operand.library is library]
    matches = library.matcher([operands[n].value for n in own]) if own else None
    if matches:
        source.add(f"    if not {source.constant(matches)}({', '.join(f'a{n}' for n in own)}):")
        source.add(*(f"        {test}" for n in own for test in _tests(source, operands[n], n)))
    for n, operand in enumerate(operands):
        if not matches or operand.library is not library:
            source.add(*(f"    {test}" for test in _tests(source, operand, n)))
        if operand.library is not None:
            null = f"not p{n}" if operand.address else f"p{n}"
            offset = source.constant(operand.address % ALIGNMENT)
            source.add(
                f"    p{n} = {source.constant(operand.library.address)}(a{n})",
                f"    if p{n} & {ALIGNMENT - 1} != {offset} or {null}: return MISS",
            )
    source.add("except Exception: return MISS")


def _tests(source: Source, operand: Operand, n: int) -> Iterator[str]:
    """Of the type and the signature of argument `n`."""
    if not operand.opaque:
        yield f"if type(a{n}) is not {source.constant(type(operand.value))}: return MISS"
    if (library := operand.library) is not None:
        yield f"if {source.constant(library.signature)}(a{n}) != {source.constant(operand.signature)}: return MISS"


def guard_updates(source: Source, operands: Sequence[Operand], updated: Collection[int]) -> None:
    """Tests that the arguments at the positions `updated` overlap no other, and may be written."""
    overlaps = Overlaps(operands, updated)
    addresses = ", ".join(f"p{n}" for n in overlaps.positions)
    source.add(f"if {source.constant(overlaps.find)}({addresses}): return MISS")
    for n in updated:
        library = operands[n].library
        assert isinstance(library, NativeLibrary)
        source.add(f"if not {source.constant(library.will_write)}(a{n}): return MISS")
