"""`egfuse export`: a fusion's kernels as files, for use without Python."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from egfuse.cli import cases
from egfuse.graph.sizes import measure
from egfuse.support.atomic import write_files
from egfuse.support.errors import Error


def add_to(commands: Any) -> None:
    parser = commands.add_parser("export", help="write a fusion's kernels as CUDA C++ with a C launcher, or as PTX")
    cases.add_arguments(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER", help="where to write the files")
    parser.add_argument("--name", help="of the files and the functions (default: that of the fusion, or its file)")
    parser.add_argument(
        "--also", type=cases.parse_sizes, action="append", default=[], metavar="NAME=N", help="more sizes to serve"
    )
    parser.add_argument("--copy-views", action="store_true", help="write every output, even a view of an input")
    parser.set_defaults(do=_export)


def _export(given: argparse.Namespace) -> None:
    from egfuse.export import export  # it imports the whole compiler, which the other commands may not need

    case = cases.case_of(given)
    sizes = case.sizes if case.arguments is None else measure(case.fusion, [np.shape(a) for a in case.arguments])
    if unknown := [name for more in given.also for name, _ in more if name not in sizes]:
        raise Error(f"--also names {unknown[0]!r}, and the fusion's symbolic extents are: {', '.join(sizes) or 'none'}")
    path, _, part = given.fusion.partition(".py:")
    name = given.name or (part if part.isidentifier() else f"{Path(path).stem}_{part}")  # a script's are numbered
    wanted = [sizes, *(sizes | dict(more) for more in given.also)]
    files = export(case.fusion, name, wanted, given.copy_views, **case.options)
    folder = Path(given.output)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_files({folder / file: text.encode() for file, text in files.items()})
    except OSError as error:
        raise Error(f"cannot write {error.filename or folder}: {error.strerror}") from None
    for file in files:
        print(f"wrote {folder / file}")
