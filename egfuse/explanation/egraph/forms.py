"""The classes of an e-graph as expressions, such as `exp(x / 8)` and `exp(x * 0.125)`. `#3` stands for class 3."""

from collections.abc import Iterator, Sequence
from itertools import islice

from egfuse.explanation.nodes import literal, spelling, subscripts
from egfuse.explanation.views import view_kinds
from egfuse.ir.terms import Cast, Component, Contract, Full, Input, Iota, Pointwise, Reduce, Scan, Term, View, postorder
from egfuse.rules.egraph import EGraph, ENode
from egfuse.rules.language.patterns import SIGNS

_OPERAND_CHARACTERS = 160  # a longer operand is given by its class, since sharing makes text grow exponentially
_MOST_FORMS = 32  # of a class that has fewer nodes


class Forms:
    """Inside, an infix op keeps the parentheses that it would need as an operand."""

    def __init__(self, egraph: EGraph) -> None:
        self.egraph = egraph
        self._terms: list[Term] = []
        self._written: list[str] = []  # the first node of each class, whose operands are earlier classes
        for number, eclass in enumerate(egraph.classes):
            first = eclass.nodes[0]
            self._terms.append(Term(first.head, *(self._terms[operand] for operand in first.operands)))
            text = self._spell(first, [self._written[operand] for operand in first.operands])
            self._written.append(text if len(text) <= _OPERAND_CHARACTERS else f"#{number}")

    def of(self, root: int) -> list[str]:
        """Each node of the class, and then those with one operand in another of its forms."""
        classes, written, others = self.egraph.classes, self._written, dict[int, list[str]]()

        def below(number: int) -> list[int]:
            return [n for node in classes[number].nodes for n in node.operands if not written[n].startswith("#")]

        def texts(nodes: Sequence[ENode]) -> Iterator[str]:
            yield from (self._spell(node, [written[n] for n in node.operands]) for node in nodes)
            for node in nodes:
                for varied in dict.fromkeys(node.operands):
                    for form in others.get(varied, ()):
                        yield self._spell(node, [form if n == varied else written[n] for n in node.operands])

        seen = {root}  # classes may form cycles, so each is entered once

        def unseen(number: int) -> list[int]:
            found = [n for n in dict.fromkeys(below(number)) if n not in seen]
            seen.update(found)
            return found

        for number in sorted(postorder([root], unseen), key=lambda number: (number == root, number)):
            nodes = classes[number].nodes
            forms = list(dict.fromkeys(islice(texts(nodes), max(_MOST_FORMS, len(nodes)))))
            others[number] = [form for form in forms[1:] if len(form) <= _OPERAND_CHARACTERS]
        return [_bare(form) for form in forms]

    def quoted(self, what: ENode | int) -> str:
        """A node, or the first of a class, for a sentence."""
        node = what if isinstance(what, ENode) else self.egraph.classes[what].nodes[0]
        return f"`{_bare(self._spell(node, [self._written[operand] for operand in node.operands]))}`"

    def shallow(self, node: ENode) -> str:
        """With each operand given by its class, unless it is an input or a constant."""
        return _bare(
            self._spell(node, [f"#{n}" if self._terms[n].operands else self._written[n] for n in node.operands])
        )

    def _spell(self, node: ENode, operands: Sequence[str]) -> str:
        term = Term(node.head, *(self._terms[operand] for operand in node.operands))
        listed = ", ".join(map(_bare, operands))
        match node.head:
            case Input(position):
                name = self.egraph.graph.arguments[position].name
                return name if name.isidentifier() else repr(name)
            case Full():
                return literal(node.head)
            case Pointwise(op) if op in SIGNS and len(operands) == 2:
                return f"({f' {SIGNS[op]} '.join(operands)})"
            case Pointwise(op):
                return f"{op}({listed})"
            case Cast(dtype):
                return f"astype({listed}, {dtype})"
            case View(mapping):
                kind = "_".join(view_kinds(term.operands[0].shape, mapping)).replace(" ", "_")
                index = "" if kind in ("reshape", "squeeze", "unsqueeze") or not mapping.index else list(mapping.index)
                return f"{kind}({operands[0] if index else listed}{index}, {term.shape})"
            case Reduce(monoid, axes, parts):
                name = monoid if parts is None else f"partial_{monoid}"
                return f"{name}({listed}, axis={axes[0] if len(axes) == 1 else axes})"
            case Contract(parts=parts):
                return f"{'einsum' if parts is None else 'partial_einsum'}({subscripts(node.head)!r}, {listed})"
            case Scan(axis, monoid, block):
                return f"cumulative_{monoid}({listed}, axis={axis}{f', block={block}' if block else ''})"
            case Component(position):
                return f"component({listed}, {position})"
            case Iota(shape, value):
                return f"iota({shape}, {value})"
        return f"({spelling(term, operands)[1]})"


def _bare(text: str) -> str:
    """Only an expression that is in parentheses as a whole starts with one."""
    return text[1:-1] if text.startswith("(") else text
