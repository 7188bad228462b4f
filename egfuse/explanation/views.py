"""Names a view by what its index map does.

>>> from egfuse.ir.terms import coordinates
>>> row, column = coordinates(2)
>>> view_kinds((8, 4), IndexMap((4, 3), (2 * column, row)))
['slice', 'transpose']
"""

from math import prod

from egfuse.ir.index import Coordinate, Index, Remainder, atom_of, flatten, row_major, terms_of, typical, variables
from egfuse.ir.terms import IndexMap, Shape
from egfuse.rules.language.maps import is_reshape


def view_kinds(source: Shape, mapping: IndexMap) -> list[str]:
    """Several, if the map composes several views."""
    shape, indices, extents = mapping.shape, mapping.index, [typical(extent) for extent in source]

    def axes_of(index: Index) -> list[int]:
        return sorted(v.axis for v in variables(index) if isinstance(v, Coordinate) and shape[v.axis] != 1)

    if is_reshape(mapping, source):
        only_unit_axes = len(shape) != len(source) and [n for n in shape if n != 1] == [n for n in source if n != 1]
        return [("squeeze" if len(shape) < len(source) else "unsqueeze") if only_unit_axes else "reshape"]
    used, kinds = [axis for index in indices for axis in axes_of(index)], set[str]()
    if len(used) > len(set(used)):  # an axis of the result runs over several of the source: judge it as flattened
        kinds.add("diagonal" if any(axes_of(i) and indices.count(i) > 1 for i in indices) else "reshape")
        indices, extents = (flatten(indices, row_major(source)),), [prod(extents)]
    order = []  # of the result's axes, from the longest step through the source to the shortest
    for index, extent in zip(indices, extents, strict=True):
        axes, whole = axes_of(index), atom_of(index)
        if (read := prod(typical(shape[axis]) for axis in axes)) != extent:
            kinds.add("slice" if read < extent else "repeat" if len(axes) == 1 else "sliding window")
        if read <= extent and len(axes) > 1:
            kinds.add("reshape")
        if read <= extent and isinstance(whole, Remainder) and typical(whole.operands[1]) == extent:
            kinds.add("roll")
        for atoms, scale in sorted(terms_of(index).items(), key=lambda term: (-len(term[0]), -abs(term[1]))):
            for atom in (atom for atom in atoms if axes_of(atom.expr)):
                order.append((axes_of(atom.expr)[0], isinstance(atom, Remainder)))
                kinds |= {"flip"} if scale < 0 else set()
    if order != sorted(order):
        kinds.add("transpose")
    if any(extent != 1 and axis not in used for axis, extent in enumerate(shape)):
        kinds.add("broadcast")
    return sorted(kinds) if kinds and 0 not in shape else ["slice"]
