"""A `Fusion` to a saturated e-graph, as plain data; and the language that its rules are written in."""

from egfuse.rules.attributes import Axes, Axis, ElementType, Expression, Extent, Map, Shape, computed
from egfuse.rules.conditions import finite, nonnegative, positive, present, used_once
from egfuse.rules.primitives import component, gather, iota, reduce, select, view
from egfuse.rules.variables import Argument, Binary, Constant, Reduction, Unary

__all__ = [
    "Argument",
    "Axes",
    "Axis",
    "Binary",
    "Constant",
    "ElementType",
    "Expression",
    "Extent",
    "Map",
    "Reduction",
    "Shape",
    "Unary",
    "component",
    "computed",
    "finite",
    "gather",
    "iota",
    "nonnegative",
    "positive",
    "present",
    "reduce",
    "select",
    "used_once",
    "view",
]
