"""Lists all that is public, one item a line. `python -m tests.surface > tests/surface.txt` pins it.

A module offers its `__all__`. A class offers the members that are named here, and the rest of it serves the compiler.
"""

import argparse
import enum
import importlib
import inspect
import json
import re
from pathlib import Path

import numpy as np

import egfuse as eg
from egfuse import cli, nvfuser
from egfuse.compiler import options
from egfuse.compiler.inspection import Saturated
from egfuse.explanation import Explanation
from egfuse.export import export
from egfuse.graph.schedules import Loops
from egfuse.ir.index import Expr
from egfuse.nvfuser.ops import OPS
from egfuse.nvfuser.scheduler import Scheduler
from egfuse.nvfuser.schedules import IterDomain
from egfuse.torch import report

ROOT = Path(__file__).parent.parent
MODULES = ["egfuse", "egfuse.rules", "egfuse.torch", "egfuse.cli", "egfuse.nvfuser", "egfuse.nvfuser.pytorch_utils"]
CONSTRUCTED = (eg.Fusion, nvfuser.FusionDefinition, nvfuser.LRUCache, nvfuser.LruFusionCache)


def objects():
    """By the name that the manual calls it: an object or its class, and its public members."""
    fusion = eg.Fusion()
    fusion.output(-fusion.input((1,), eg.float32))
    program, definition = eg.compile(fusion, target="sim"), nvfuser.FusionDefinition()
    return {
        "fusion": (fusion, "input scalar output inputs outputs schedule save to_json"),
        "tensor": (eg.Tensor, "shape dtype ndim size T mT"),
        "dtype": (eg.float32, "name itemsize is_float is_integer is_narrow"),
        "extent": (Expr, "evaluate"),
        "loops": (Loops, "split merge reorder rfactor bind extents"),
        "jitted": (eg.jit(abs), "__call__ compile trace"),
        "program": (program, "__call__ kernels estimate_us explain specialize fusion"),
        "kernel": (program.kernels[0], "name source schedule estimate_us traffic_bytes"),
        "explanation": (Explanation, "text html save"),
        "egraph": (Saturated, "equal forms why_not save"),
        "validation": (eg.validate(program, np.ones(1, np.float32)), "verdict"),
        "mismatch": (eg.Mismatch("wrong", ""), "verdict"),
        "rule": (eg.rule(lambda x: (x * 1, x)), "show"),
        "report": (report(), "compiled fallback fallback_ops reasons"),
        "fd": (
            definition,
            """define_tensor from_pytorch define_scalar define_constant define_vector add_output ops sched definition
            execute manual_execute validate manual_validate validate_definition id repro_script_for last_repro_script
            fusion_ir cuda_code_for last_cuda_code scheduled_fusion_ir_for last_scheduled_fusion_ir debug_output""",
        ),
        "fd.ops": (definition.ops, "at shape tensor_sizes"),
        "fd.sched": (Scheduler, " ".join(name for name in vars(Scheduler) if not name.startswith("_"))),
        "tv": (
            nvfuser.TensorView,
            """dtype ndim size shape axis get_loop_domain get_logical_domain split inner_split outer_split merge reorder
            rfactor cache_after cache_before set_memory_type set_allocation_domain""",
        ),
        "axis": (IterDomain, "extent is_reduction parallelize"),
        "cache": (nvfuser.FusionCache, "get reset num_fusions stats serialize deserialize"),
    }


def _parameters(signature):
    kept = [p.replace(annotation=p.empty) for name, p in signature.parameters.items() if name != "self"]
    return str(inspect.Signature(kept))


def _described(name, value):
    if isinstance(value, type) and issubclass(value, enum.Enum):
        return f"{name}: {' '.join(value.__members__)}"
    if isinstance(value, type) and issubclass(value, Exception):
        return f"{name}: a kind of {value.__base__.__name__}"
    if inspect.isroutine(value) or any(value is each for each in CONSTRUCTED):
        return name + _parameters(inspect.signature(value))
    return name


def _commands(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (line for command in action.choices.values() for line in _commands(command))
        elif not isinstance(action, argparse._HelpAction):
            value = "|".join(action.choices) if action.choices else action.metavar or action.dest.upper()
            value = {0: "", "?": f"[{value}]", "*": f"[{value}...]"}.get(action.nargs, value)
            yield " ".join([parser.prog, *action.option_strings, value]).rstrip()


def _fields(value, path):
    """Of a JSON value. Where the keys are the fusion's own names, or the driver's, they are shown as `*`."""
    if isinstance(value, list):
        yield from (line for item in value for line in _fields(item, path))
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{'*' if path.endswith(('ranges', 'views', 'attributes')) else key}"
            yield from (inner, *_fields(item, inner))


def _exported():
    """For a fusion with a parameter of each role, and scratch memory."""
    fusion = eg.Fusion()
    x, state = fusion.input(("n", 8), eg.bfloat16, name="x"), fusion.input((8,), eg.float32, name="state")
    index, scale = fusion.input((2,), eg.int64, name="index"), fusion.scalar(eg.float32, name="scale")
    fusion.output(state[::-1] * scale, into=state)
    fusion.output(x[index], name="picked")
    fusion.output(x.T, name="turned")
    header = export(fusion, "name", [{"n": 100}], target="sm_90")["name.h"]
    code = " ".join(re.sub(r"//.*", "", header).split())
    declarations = re.findall(r"typedef .*?} \w+;|(?:size_t|const char\*) name_\w+\(.*?\);", code)
    yield from (f"name.h: {declaration}" for declaration in declarations)
    described = json.loads(export(fusion, "name", [{"n": 100}], target="sm_90", emit="ptx")["name.launch.json"])
    yield from sorted({line for line in _fields(described, "launch.json") if not line.endswith("*")})


def lines():
    yield _described("egfuse.__version__", eg.__version__)  # not in `__all__`, where it would replace a module's own
    for module in map(importlib.import_module, MODULES):
        yield from (_described(f"{module.__name__}.{name}", getattr(module, name)) for name in sorted(module.__all__))
    for owner, (value, members) in objects().items():
        for member in members.split():
            found = inspect.getattr_static(value, member)
            yield _described(f"{owner}.{member}", getattr(value, member) if isinstance(found, staticmethod) else found)
    yield from (f"fd.ops.{name}{_parameters(OPS[name].signature)}" for name in sorted(OPS))
    yield from (f"option {name}" for name in options._NAMES)
    sources = "".join(path.read_text("utf-8") for path in ROOT.glob("egfuse/**/*.py"))
    yield from (f"variable {name}" for name in sorted(set(re.findall(r'"(EGFUSE_[A-Z_]+)"', sources))))
    yield from _commands(cli._parser())
    yield from _exported()


if __name__ == "__main__":
    print("\n".join(lines()))
