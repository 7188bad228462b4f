"""A definition as Python that defines it again."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from egfuse.nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype
from egfuse.nvfuser.record import Record
from egfuse.nvfuser.values import Scalar, Statement, TensorView, Val


def _literal(value: Any) -> str:
    if not isinstance(value, float):
        return repr(value)
    if not math.isfinite(value):
        return f'float("{value}")'
    return text if float(text := f"{value:#.6g}") == value else repr(value)


def _is_number(value: Any) -> bool:
    """Whether it is a constant that a Python number would give."""
    return (
        isinstance(value, Scalar)
        and value.is_literal
        and value.dtype() is torch_dtype_to_nvfuser_dtype(type(value.draft.value))
    )


def _argument(value: Any) -> str:
    return _literal(value.draft.value) if _is_number(value) else repr(value)


def _call(statement: Statement) -> str:
    arguments, shown = dict(statement.arguments), list[str]()
    if statement.op.name in ("sum", "prod"):
        arguments["dtype"] = statement.results[0].dtype()
    for name, value in arguments.items():
        parameter = statement.op.signature.parameters[name]
        is_required = parameter.default is parameter.empty
        if is_required and isinstance(value, Val) and "=" not in "".join(shown):
            shown.append(_argument(value))
        elif is_required or value != parameter.default:
            shown.append(f"{name}={_argument(value)}")
    return f"{', '.join(map(repr, statement.results))} = fd.ops.{statement.op.name}({', '.join(shown)})"


def _lines(fusion: Record) -> Iterator[str]:
    for value, declared in fusion.declared.items():
        if declared is None:
            yield f"{value} = fd.define_scalar(None, dtype={value.dtype()})"
            continue
        is_plain = declared.stride_order in ([], list(reversed(range(len(declared.shape)))))
        yield (
            f"{value} = fd.define_tensor(shape={declared.shape}, contiguity={declared.contiguity}, "
            f"dtype={value.dtype()}, is_cpu={declared.is_cpu}"
            f"{'' if is_plain else f', stride_order={declared.stride_order}'})"
        )
    live = fusion.live()
    for value in dict.fromkeys(x.statement.results[0] if x.statement else x for x in live):
        if value.statement is not None:
            yield _call(value.statement)
        elif isinstance(value, Scalar) and value not in fusion.declared and not _is_number(value):
            yield f"{value} = fd.define_scalar({_literal(value.draft.value)}, dtype={value.dtype()})"
    for output in fusion.results:
        statement = output.tensor.statement
        is_said = statement is not None and statement.arguments.get("stride_order") == output.stride_order
        more = [output.alias] if output.alias else [output.stride_order] if output.stride_order and not is_said else []
        yield f"fd.add_output({', '.join(map(repr, [output.tensor, *more]))})"
    for value in live if fusion.schedules else ():
        if isinstance(value, TensorView) and value in fusion.schedules:
            yield from fusion.schedules[value].lines()


def definition(fusion: Record) -> str:
    imports = ["from egfuse.nvfuser import ParallelType"] if fusion.schedules else []
    body = "".join(f"    {line}\n" for line in [*imports, *_lines(fusion)] or ["pass"])
    return f"def nvfuser_fusion(fd : FusionDefinition) -> None :\n{body}"


def _input(x: Any) -> str:
    if not isinstance(x, torch.Tensor):
        return _literal(x)
    made = f"dtype={x.dtype}, device='{x.device}'"
    if x.is_contiguous():
        return f"torch.testing.make_tensor({tuple(x.shape)}, {made})"
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    return f"torch.testing.make_tensor(({span},), {made}).as_strided({tuple(x.shape)}, {x.stride()})"


def script(fusion: Record, inputs: Sequence[Any] | None) -> str:
    """It runs in nvFuser, and with `egfuse run`."""
    text = (
        f"# torch version: {torch.__version__}\nimport torch\nfrom nvfuser_direct import FusionDefinition, DataType\n"
    )
    text += f"{definition(fusion).replace('egfuse.nvfuser', 'nvfuser_direct')}"
    text += "with FusionDefinition() as fd:\n    nvfuser_fusion(fd)\n"
    if inputs is None:
        return text
    listed = "".join(f"    {_input(x)},\n" for x in inputs)
    method = "manual_execute" if fusion.schedules else "execute"
    return f"{text}\ninputs = [\n{listed}]\nfd.{method}(inputs)\n"
