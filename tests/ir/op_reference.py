"""The manual's table of ops, from the op table. `python -m tests.ir.op_reference` writes it."""

import re
from pathlib import Path

from egfuse.ir.ops import PUBLIC_OPS

PAGE = Path(__file__).parents[2] / "docs/graphs.md"
_MARK = "<!-- Written by `python -m tests.ir.op_reference` from egfuse/ir/ops.py. -->\n\n"


def table():
    alike = {}
    for op in PUBLIC_OPS:
        kinds = ", ".join(kind for kind in op.kinds if kind != "uint")
        notes = ["The result is bool." * op.predicate, "Integers and bools come back as they are." * op.keeps_integers]
        alike.setdefault((op.arity, kinds, " ".join(filter(None, [*notes, op.note]))), []).append(f"`{op.name}`")
    rows = [(", ".join(names), *facts) for facts, names in sorted(alike.items(), key=lambda item: item[0][0])]
    rows = [("functions", "operands", "computed in", "notes"), ("---",) * 4, *rows]
    return "".join(f"| {' | '.join(map(str, row))} |\n".replace("|  |", "| |") for row in rows)


def current_page():
    before, _, after = PAGE.read_text("utf-8").partition(_MARK)
    return before + _MARK + table() + re.sub(r"\A(\|.*\n)*", "", after)


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
