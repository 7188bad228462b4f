"""`egfuse.saturate`: a fusion's e-graph, for people to ask about. Compiling runs none of this.

>>> import egfuse as eg
>>> x = (fusion := eg.Fusion()).input((4, 6), eg.float32, name="x")
>>> fusion.output(x / 8)
>>> saturate(fusion).equal(x / 8, x * 0.125)
True
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egfuse.compiler.options import Options, parse_options
from egfuse.compiler.program import symbols_of
from egfuse.compiler.stages import inquiry
from egfuse.graph.fusion import Fusion
from egfuse.graph.specialization import bind, declared_layouts, specialize
from egfuse.graph.tensor import Tensor
from egfuse.ir.checked_updates import with_guarded_updates
from egfuse.ir.graph import Graph, Pin
from egfuse.ir.index import Symbol
from egfuse.ir.terms import Term, walk
from egfuse.rules.language.rule import Rule
from egfuse.runtime.interpreter_state import compiling
from egfuse.support.atomic import write_files
from egfuse.support.errors import Error, located, within

if TYPE_CHECKING:
    from egfuse.explanation.egraph.inquiry import Inquiry


class Saturated:
    """All that the rules prove equal in a fusion, for one class of sizes."""

    @compiling()
    def __init__(self, fusion: Fusion, options: Options, sizes: Mapping[str, int], asked: Sequence[Term] = ()) -> None:
        self._owner, self._fusion, self._options, self._sizes = fusion, fusion.copy(), options, dict(sizes)
        typical = {name: Symbol(name).typical for name in symbols_of(fusion)}
        self._specialization, _ = bind(fusion, declared_layouts(fusion, **{**typical, **sizes}))
        self._inquiry = inquiry(self._graph(asked), options)

    def equal(self, a: Tensor, b: Tensor, /) -> bool:
        """Whether the rules prove the two equal. False means only that they do not."""
        with located("equal"):
            _, (first, second) = self._find([a, b])
        return first == second

    def forms(self, tensor: Tensor, /) -> list[str]:
        """Expressions that are equal to `tensor`."""
        with located("forms"):
            holder, (number,) = self._find([tensor])
        return holder.forms.of(number)

    def why_not(self, rule: Rule | str, /) -> str:
        """Where the nearest match of a rule failed, or else where it fired. A name may be that of a family."""
        offered = self._options.offered
        with located("why_not"):
            if not isinstance(rule, Rule | str):
                raise Error(f"it takes a rule or the name of one, and got {rule!r}")
            if not (found := [each for each in offered if rule in (each, each.name, each.family)]):
                close = get_close_matches(rule, [each.name for each in offered], 1) if isinstance(rule, str) else []
                hint = f"; did you mean {close[0]!r}?" if close else ": one of your own must be given in rules="
                raise Error(f"this e-graph has no rule {rule.name if isinstance(rule, Rule) else rule!r}{hint}")
        return "\n".join(map(self._inquiry.why_not, found))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a picture of the classes, to `.svg` or `.html`, or a program for egglog, to `.egg`."""
        from egfuse.explanation.egraph.egg import egg_program
        from egfuse.explanation.egraph.picture import picture

        forms = self._inquiry.forms
        with within(f"cannot save to {path}"):
            match Path(path).suffix.lower() if isinstance(path, str | os.PathLike) else None:
                case ".svg":
                    text = picture(forms)
                case ".html":
                    text = f'<!doctype html><meta charset="utf-8"><title>e-graph</title>\n{picture(forms)}'
                case ".egg":
                    text = egg_program(forms.egraph)
                case _:
                    raise Error("give a path that ends in .svg or .html, for a picture, or in .egg, for egglog")
            try:
                write_files({Path(path): text.encode()})
            except OSError as error:
                raise Error(error.strerror) from None
            except ValueError as error:
                raise Error(f"it is not a path: {error}") from None

    def __repr__(self) -> str:
        classes = self._inquiry.forms.egraph.classes
        return f"<e-graph of {len(classes)} classes and {sum(len(eclass.nodes) for eclass in classes)} nodes>"

    def _graph(self, asked: Sequence[Term]) -> Graph:
        """Its last pins hold `asked`, and ask for nothing. To make them outputs would keep their quotients exact."""
        fusion, count = self._fusion.copy(), len(self._fusion.results)
        for term in asked:
            fusion.add_output(term, None, None)
        graph = specialize(fusion, self._specialization)
        pins = tuple(Pin(output.term, output.term, ()) for output in graph.outputs[count:])
        return with_guarded_updates(replace(graph, outputs=graph.outputs[:count], pins=graph.pins + pins))

    def _find(self, tensors: Sequence[Tensor]) -> tuple[Inquiry, list[int]]:
        """An e-graph that has the tensors, and their classes. For one that no output needs, that is a new e-graph."""
        for tensor in tensors:
            self._owner._require_own(tensor)
        terms = [tensor.term for tensor in tensors]
        is_held = set(walk(self._fusion.roots)).issuperset(terms)
        holder = self if is_held else Saturated(self._owner, self._options, self._sizes, terms)
        pins = holder._graph(terms).pins[-len(terms) :]
        return holder._inquiry, [holder._inquiry.position(pin.term) for pin in pins]


def saturate(fusion: Fusion, /, *, sizes: Mapping[str, int] | None = None, **options: Any) -> Saturated:
    """The e-graph that `compile` builds with these options. `sizes` are those of the symbolic extents."""
    if not isinstance(fusion, Fusion):
        raise Error(f"saturate takes a Fusion, and got a {type(fusion).__name__}; a jitted function has .trace")
    if not isinstance(sizes, Mapping | None) or not all(isinstance(name, str) for name in sizes or ()):
        raise Error(f"sizes must be like {{'n': 768}}, and is {sizes!r}")
    return Saturated(fusion, parse_options(options), sizes or {})
