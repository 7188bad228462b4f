"""The Python function that runs a graph: it calls the program of each piece, and takes the views that are returned."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from egfuse.ir.terms import postorder
from egfuse.torch.calls import is_from_call
from egfuse.torch.nodes import example, is_view
from egfuse.torch.programs import Compiled, describe, failure
from egfuse.torch.sizes import Sizes
from egfuse.torch.splitter import Piece
from egfuse.torch.statements import Statements, reinterpret
from egfuse.torch.translation import is_number


def wrap(
    module: GraphModule,
    steps: Sequence[Piece | Node],
    programs: Mapping[Piece, Compiled],
    sizes: Sizes,
    replayers: Mapping[Piece, Callable[[list[Any]], Any]],
) -> Callable[[list[Any]], Any]:
    """The function takes its arguments as one list, and empties it, so that each is freed after its last use."""
    results = module.graph.output_node().all_input_nodes
    body = Statements(sizes, set(postorder(results, lambda node: node.all_input_nodes[:1] if is_view(node) else ())))
    body.add(f"[{body.define(module.graph.find_nodes(op='placeholder'))}] = arguments", "arguments.clear()")
    body.add(*(f"{name} = {body.names[node]}{access}" for name, (node, access) in sizes.sources.items()))
    for step in steps:
        body.next_step()
        if isinstance(step, Piece):
            _run_piece(body, step, programs[step], replayers.get(step, programs[step].program.boxed))
        elif step.op == "output":
            body.add(f"return {body.text(step.args[0])}")
        else:
            text = body.invocation(step)
            body.add(f"{body.define([step])} = {text}")
    function = body.function("arguments", "<egfuse graph>")
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def _run_piece(body: Statements, piece: Piece, compiled: Compiled, run: Callable[[list[Any]], Any]) -> None:
    def argument(node: Node) -> str:
        is_on_host = is_number(node, piece.device) and isinstance(example(node), torch.Tensor)
        return f"{body.text(node)}.item()" if is_on_host else body.text(node)

    arguments = [*map(argument, piece.inputs), *map(body.text, piece.passed)]
    arguments += [f"{body.constant(_size_carrier)}({n}, {body.constant(piece.device)})" for n in compiled.size_carriers]
    body.add(f"given = [{', '.join(arguments)}]")
    body.next_step()  # the list alone now holds the values that nothing later needs
    fail = body.constant(partial(failure, fusion=compiled.program.fusion, description=describe(piece)))
    body.add(
        f"try: [{body.define(piece.outputs)}] = {body.constant(run)}(given)",
        "except Exception as error:",
        f"    if {body.constant(_is_from_pytorch)}(error): raise",
        f"    raise {fail}(error) from error",
    )
    for node, updated in piece.in_arguments:
        body.add(f"{body.define([node])} = {body.text(updated)}")
    body.laid_out.update(node for node in piece.outputs if node not in piece.calls)


def _is_from_pytorch(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or is_from_call(error)


@cache
def _one_element(device: torch.device) -> torch.Tensor:
    return torch.empty(1, dtype=torch.bool, device=device)


def _size_carrier(length: int, device: torch.device) -> Any:
    return reinterpret(_one_element(device), (length,), (0,), 0)
