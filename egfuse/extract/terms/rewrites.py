"""Which nodes of a class are rewrites to be tried by partitioning, and under what names.

How a reduction is done decides kernel boundaries, which counting work cannot judge. How it is spelled does not. So
`sum(x.T, 0)` and `sum(x, 1)` are no rewrites of each other, and to do either in parts is one rewrite, with one name.
The rules for products move boundaries too, so their nodes are tried in whatever class they stand.
"""

from collections.abc import Sequence
from typing import NamedTuple

from egfuse.ir.terms import Cast, Component, Contract, Gather, Pointwise, Reduce, Scan, Scatter, Select, Shape, View
from egfuse.rules.catalog import BUILT_IN, JOINT_TRIALS, PRODUCT_TRIALS, RESPELLINGS
from egfuse.rules.egraph import EClass, ENode
from egfuse.rules.families.domain import nested_reductions_join
from egfuse.rules.families.rfactor import reduce_in_parts, reduce_inner_axes_first

Axes = tuple[int, ...]
SPLITS = reduce_in_parts.name, reduce_inner_axes_first.name  # the rules that make two reductions of one


class Name(NamedTuple):
    """The nodes of a neighbourhood that have one name are taken together."""

    rule: str
    shape: Shape
    axes: Axes  # tell it from the rule's other rewrites of that shape


def is_as_written(node: ENode) -> bool:
    """Whether it is the user's, or another spelling of that."""
    return node.rule is None or node.rule in RESPELLINGS


def _trades_products(node: ENode, eclass: EClass, classes: Sequence[EClass]) -> bool:
    """Whether a user's rule has replaced products with others, such as `x @ a + x @ b` with `x @ (a + b)`.

    Both sides must then be planned: the count of instructions prices a product's result as one load.
    """

    def is_at_product(each: ENode) -> bool:
        return any(isinstance(x.head, Contract) for x in (each, *(classes[n].nodes[0] for n in each.operands)))

    is_users = node.rule is not None and node.rule not in BUILT_IN
    return is_users and node is not eclass.nodes[0] and is_at_product(node) and is_at_product(eclass.nodes[0])


def rewrite_names(eclass: EClass, classes: Sequence[EClass], sizes: Sequence[int]) -> dict[ENode, Name]:
    found = _reduction_names(eclass, classes, sizes)
    is_joint = eclass.nodes[0].rule in JOINT_TRIALS  # such reductions share a kernel only if all are in parts, or none
    names = {
        n: Name(rule, (), ()) if is_joint else Name(rule, eclass.type.shape, axes) for n, (rule, axes) in found.items()
    }
    for node in (node for node in eclass.nodes[1:] if node.rule in PRODUCT_TRIALS):
        shape = () if node.rule in JOINT_TRIALS else _shared(node, eclass, classes).type.shape
        names[node] = Name(str(node.rule), shape, ())
    for node in (node for node in eclass.nodes if _trades_products(node, eclass, classes)):
        names.setdefault(node, Name(str(node.rule), eclass.type.shape, ()))
    return names


def _shared(node: ENode, eclass: EClass, classes: Sequence[EClass]) -> EClass:
    """What a rewrite of a product views, such as a scale: all that share it gain only together."""
    viewing = node if isinstance(node.head, View) or not node.operands else classes[node.operands[-1]].nodes[0]
    is_new_view = isinstance(viewing.head, View) and not isinstance(node.head, Contract)
    return classes[viewing.operands[0]] if is_new_view else eclass


def bypasses(classes: Sequence[EClass]) -> set[tuple[int, int]]:
    """The nodes that would bring in a rewrite of a product untried, as a view does that has moved through one.

    Each is a class that exists without such rewrites, and the position in it of a node that needs one.
    """
    if not any(node.rule in PRODUCT_TRIALS for eclass in classes for node in eclass.nodes):
        return set()
    missing: dict[tuple[int, int], set[int]] = {}
    users: list[list[tuple[int, int]]] = [[] for _ in classes]
    for number, eclass in enumerate(classes):
        for position, node in enumerate(eclass.nodes):
            if node.rule not in PRODUCT_TRIALS or not node.operands:
                missing[number, position] = set(node.operands)
                for operand in missing[number, position]:
                    users[operand].append((number, position))
    plain: set[int] = set()
    for number in (pending := [number for (number, _), operands in missing.items() if not operands]):
        if number not in plain:
            plain.add(number)
            for user in users[number]:
                missing[user].remove(number)
                if not missing[user]:
                    pending.append(user[0])
    return {place for place, operands in missing.items() if operands and place[0] in plain}


def late_gathers(classes: Sequence[EClass]) -> set[tuple[int, int]]:
    """The gathers from pointwise work on a product that could pick from its operands, and so need not store it."""
    after: set[int] = set()
    for number, eclass in enumerate(classes):
        head, operands = eclass.nodes[0].head, eclass.nodes[0].operands
        if isinstance(head, Contract) or (isinstance(head, Pointwise | Cast | View) and not after.isdisjoint(operands)):
            after.add(number)
    return {
        (number, position)
        for number, eclass in enumerate(classes if after else ())
        for position, node in enumerate(eclass.nodes)
        if isinstance(node.head, Gather) and node.operands[0] in after
        if any(isinstance(other.head, Pointwise) for other in eclass.nodes)
    }


def inside_stencils(classes: Sequence[EClass], sizes: Sequence[int]) -> set[tuple[int, int]]:
    """The nodes that read part of a selection which is viewed many times over, as an array with a new interior is.

    If all views read the whole, it alone is stored between two steps of a stencil, and not its parts as well.
    """

    def is_selection(number: int) -> bool:
        return isinstance(classes[number].nodes[0].head, Select)

    views: dict[int, list[int]] = {}
    for number, eclass in enumerate(classes):
        if isinstance((first := eclass.nodes[0]).head, View) and not first.rule and is_selection(first.operands[0]):
            views.setdefault(first.operands[0], []).append(number)
    return {
        (number, position)
        for whole, numbers in views.items()
        if len(numbers) > 1 and sum(sizes[number] for number in numbers) > 1.5 * sizes[whole]
        for number in numbers
        for position, node in enumerate(classes[number].nodes)
        if position and (isinstance(node.head, Select) or any(map(is_selection, node.operands)))
    }


def _reduction_names(eclass: EClass, classes: Sequence[EClass], sizes: Sequence[int]) -> dict[ENode, tuple[str, Axes]]:
    first, *others = eclass.nodes
    folds = [node for node in eclass.nodes if isinstance(node.head, Reduce)]
    names: dict[ENode, tuple[str, Axes]] = {
        node: (str(node.rule), ())
        for node in others
        if not is_as_written(node)
        and (folds or isinstance(node.head, Component | Scan) or isinstance(first.head, Scatter))
    }
    if not isinstance(first.head, Reduce):
        return names

    def elements(node: ENode) -> int:
        return sizes[node.operands[0]]

    joint = min((n for n in folds if n not in names), key=lambda n: (-elements(n), len(_axes(n)), n.operands))
    groupings: dict[int, Axes] = {}  # of two nested reductions, by the size of the inner one's result
    for node in folds:
        rule, axes, inner = str(node.rule), _axes(joint), classes[node.operands[0]].nodes[0]
        if rule == reduce_inner_axes_first.name or (node not in names and elements(node) < elements(joint)):
            # A grouping that is derived from another is not worth a trial of its own.
            if rule != nested_reductions_join.name and inner.operands and elements(inner) == elements(joint):
                axes = groupings.setdefault(elements(node), _axes(node) if groupings else axes)
            names[node] = reduce_inner_axes_first.name, axes
        elif node in names:
            # Where the user nested two reductions, the joint one may be done in parts, and so may the outer alone.
            is_outer = rule == reduce_in_parts.name and elements(inner) == elements(first) < elements(joint)
            names[node] = rule, _axes(inner) if is_outer else axes
    return names


def _axes(node: ENode) -> Axes:
    return node.head.axes if isinstance(node.head, Reduce) else ()
