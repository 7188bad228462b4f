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
from pathlib import Path
from typing import Any

from egfuse.compiler.options import Options, parse_options
from egfuse.compiler.program import symbols_of
from egfuse.compiler.stages import StoredVerdicts
from egfuse.graph.fusion import Fusion
from egfuse.graph.specialization import bind, declared_layouts, specialize
from egfuse.graph.tensor import Tensor
from egfuse.ir.checked_updates import with_guarded_updates
from egfuse.ir.graph import Graph
from egfuse.ir.index import Symbol
from egfuse.ir.terms import walk
from egfuse.runtime.interpreter_state import compiling
from egfuse.support.atomic import write_files
from egfuse.support.errors import Error, located, within


class Saturated:
    """All that the rules prove equal in a fusion, for one class of sizes."""

    @compiling()
    def __init__(self, fusion: Fusion, options: Options, sizes: Mapping[str, int]) -> None:
        from egfuse.explanation.egraph.forms import Forms
        from egfuse.rules.egraph.saturate import Saturation

        self._owner, self._fusion, self._options, self._sizes = fusion, fusion.copy(), options, dict(sizes)
        typical = {name: Symbol(name).typical for name in symbols_of(fusion)}
        self._specialization, _ = bind(fusion, declared_layouts(fusion, **{**typical, **sizes}))
        self._saturation = Saturation(self._graph(self._fusion), options.rules, StoredVerdicts())
        self._saturation.run()
        self._forms = Forms(self._saturation.result())
        _, self._positions = self._saturation.log.classes()

    def equal(self, a: Tensor, b: Tensor, /) -> bool:
        """Whether the rules prove the two equal. False means only that they do not."""
        with located("equal"):
            _, (first, second) = self._find([a, b])
        return first == second

    def forms(self, tensor: Tensor, /) -> list[str]:
        """Expressions that are equal to `tensor`."""
        with located("forms"):
            holder, (number,) = self._find([tensor])
        return holder._forms.of(number)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a picture of the classes, to `.svg` or `.html`, or a program for egglog, to `.egg`."""
        from egfuse.explanation.egraph.egg import egg_program
        from egfuse.explanation.egraph.picture import picture

        with within(f"cannot save to {path}"):
            match Path(path).suffix.lower() if isinstance(path, str | os.PathLike) else None:
                case ".svg":
                    text = picture(self._forms)
                case ".html":
                    text = f'<!doctype html><meta charset="utf-8"><title>e-graph</title>\n{picture(self._forms)}'
                case ".egg":
                    text = egg_program(self._forms.egraph)
                case _:
                    raise Error("give a path that ends in .svg or .html, for a picture, or in .egg, for egglog")
            try:
                write_files({Path(path): text.encode()})
            except OSError as error:
                raise Error(error.strerror) from None
            except ValueError as error:
                raise Error(f"it is not a path: {error}") from None

    def __repr__(self) -> str:
        classes = self._forms.egraph.classes
        return f"<e-graph of {len(classes)} classes and {sum(len(eclass.nodes) for eclass in classes)} nodes>"

    def _graph(self, fusion: Fusion) -> Graph:
        return with_guarded_updates(specialize(fusion, self._specialization))

    def _find(self, tensors: Sequence[Tensor]) -> tuple[Saturated, list[int]]:
        """An e-graph that has the tensors, and their classes. For one that no output needs, that is a new e-graph."""
        for tensor in tensors:
            self._owner._require_own(tensor)
        is_held = set(walk(self._fusion.roots)).issuperset(tensor.term for tensor in tensors)
        wider = (self._fusion if is_held else self._owner).copy()
        for tensor in tensors:
            wider.add_output(tensor.term, None, None)
            wider.assume(tensor.conditions)
        holder = self if is_held else Saturated(wider, self._options, self._sizes)
        outputs = holder._graph(wider).outputs[-len(tensors) :]
        return holder, [holder._positions[holder._saturation.class_of[output.term]] for output in outputs]


def saturate(fusion: Fusion, /, *, sizes: Mapping[str, int] | None = None, **options: Any) -> Saturated:
    """The e-graph that `compile` builds with these options. `sizes` are those of the symbolic extents."""
    if not isinstance(fusion, Fusion):
        raise Error(f"saturate takes a Fusion, and got a {type(fusion).__name__}; a jitted function has .trace")
    if not isinstance(sizes, Mapping | None) or not all(isinstance(name, str) for name in sizes or ()):
        raise Error(f"sizes must be like {{'n': 768}}, and is {sizes!r}")
    return Saturated(fusion, parse_options(options), sizes or {})
