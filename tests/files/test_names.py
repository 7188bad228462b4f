"""No name or message in a file reaches generated source, a page, a file name or a terminal as anything but text."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

import egfuse as eg
from egfuse.cli import main
from egfuse.rules.egraph import engine
from tests.files.test_samples import centred, tuning_for_this_machine

BAIT = "\"'); */ ??/\r\n#error bait\n%1 = {0} \\\0\x1b[2J\u202e\u2028\ud800</pre></title><script>[/bold]../é\\"
NAMES = [BAIT, BAIT + " ", "", "9", "x" * 100_000, "int", "x", "x", "X", "x 1", "x_1", "x_2", "faults", "scratch"]
NAMES += ["stream", "threadIdx", "entry", "block", "add", "shared_memory", "n", "parts"]
SYMBOLS = [("parts", "part"), ("l000", "element"), ("self", "min"), ("int", "block"), ("N", "n"), ("sizes", "x" * 64)]


def built(names, message, rows="m", columns="n"):
    """As it comes back from a file."""
    fusion = eg.Fusion()
    x = fusion.input((rows, columns), eg.float32, name=names[0])
    picks, scale = fusion.input(3, eg.int64, name=names[1]), fusion.scalar(eg.float16, name=names[0])
    total = x * scale + sum(fusion.input(columns, eg.float32, name=name) for name in names[2:])
    fusion.output(eg.take(total, picks, axis=0), name=names[0])
    fusion.output(eg.max(total), name=names[1])
    fusion.output(x.T, name=names[0])
    document = json.loads(fusion.to_json())
    for condition in (*document["checks"], *document["constraints"]):
        condition["message"] = message
    return json.dumps(document)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    (folder / "odd.json").write_text(built(NAMES, BAIT))
    (folder / "plain.json").write_text(built([f"name{n}" for n in range(len(NAMES))], "message"))
    return folder / "odd.json", folder / "plain.json"


def skeleton(source):
    """What is left of C++, PTX or LLVM IR without its words and comments."""
    assert all(line.isascii() and line.isprintable() for line in source.replace("\t", " ").split("\n"))
    assert not re.search(r"(\\|\?\?/) *\n", source)  # which would join the next line to a comment
    return re.sub(r"\s+", "", re.sub(r"[\w.]+", "w", re.sub(r"//.*", "", source)))


def is_harmless(text):
    return all(line.isprintable() for line in text.split("\n"))


@pytest.mark.parametrize(("target", "emit"), [("cpu", "cuda"), ("sim", "cuda"), ("sm_90", "cuda"), ("sm_90", "ptx")])
def test_names_change_only_the_words_of_a_kernel(files, target, emit):
    odd, plain = (eg.compile(eg.load(file), target=target, emit=emit).specialize(m=5, n=7) for file in files)
    assert [skeleton(kernel.source) for kernel in odd.kernels] == [skeleton(kernel.source) for kernel in plain.kernels]
    if target != "sm_90":
        x, *rows = np.arange(35, dtype=np.float32).reshape(5, 7), *2 ** np.indices((len(NAMES) - 2, 7), np.float32)[0]
        taken, most, _ = odd(x, np.array([4, 0, -2]), 2.0, *rows)
        assert taken.tolist() == (2 * x + sum(rows))[[4, 0, -2]].tolist() and most == 68 + sum(rows)[0]
        for arguments in ((x, np.array([5, 0, 0]), 2.0, *rows), (x[:0], np.array([0, 0, 0]), 2.0, *rows), ()):
            with pytest.raises(eg.Error, match="#error bait") as refusal:
                odd(*arguments)
            assert is_harmless(str(refusal.value))


def test_a_name_cannot_shadow_one_that_the_kernel_needs():
    """The words of a kernel, such as those of its helper functions, become the names of its inputs."""

    def program(names):
        fusion = eg.Fusion()
        total = sum(fusion.input((4096, 512), eg.bfloat16, name=name) for name in names)
        fusion.output(eg.exp(total) / eg.max(total, axis=1, keepdims=True))
        return eg.compile(fusion, target="sm_90")

    source = program("abcdefghijkl").kernels[0].source
    helpers = [re.sub(r"_\d+$", "", name) for name in re.findall(r"__forceinline__ [\w ]+ (\w+)\(", source)]
    assert len(helpers) > 3 and program(helpers).kernels


@pytest.mark.parametrize(("rows", "columns"), SYMBOLS, ids=lambda name: name[:9])
def test_a_symbol_is_not_taken_for_one_of_the_compilers(rows, columns):
    fusion = eg.Fusion()
    x = fusion.input((rows, columns), eg.int32)
    fusion.output(eg.sum(x[:99_999] * x.shape[0] + x.shape[1]))
    given = np.arange(60_000, dtype=np.int32).reshape(300, 200)
    program = eg.compile(fusion, target="sim").specialize(**{rows: 300, columns: 200})
    assert len(program.kernels) == 2, "the sum should be in parts, whose number is a symbol too"
    assert program(given) == (given * 300 + 200).sum()


def test_egglog_is_told_no_name(monkeypatch, tmp_path):
    told = []
    for method in ("start", "step"):
        real = getattr(engine.Engine, method)
        monkeypatch.setattr(engine.Engine, method, lambda *a, real=real, **k: told.append(repr(a[1])) or real(*a, **k))
    (path := tmp_path / "f.json").write_text(built(["bait"] * 3, "bait", rows="bait"))
    assert eg.compile(eg.load(path), target="sim").kernels and told and "bait" not in "".join(told)


def tags_of(html):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, [name for name, _ in attributes]))
    parser.feed(html)
    return found


def test_names_change_only_the_text_of_an_explanation(files):
    odd, plain = (eg.compile(eg.load(file), target="sim").specialize(m=5, n=7).explain() for file in files)
    assert tags_of(odd.html()) == tags_of(plain.html()) and is_harmless(odd.html())
    assert is_harmless(str(odd)) and str(odd).count("\n") == str(plain).count("\n") and "#error bait" in str(odd)


@pytest.mark.parametrize("emit", ["cuda", "ptx"])
def test_names_change_only_the_words_of_an_export(files, tmp_path, emit):
    written = []
    for file in files:
        options = ["--target", "sm_90", "--emit", emit, "--size", "m=5,n=7", "--name", "f"]
        folder = tmp_path / file.stem
        assert main(["export", str(file), "-o", str(folder), *options]) == 0
        written.append({path.name: path.read_text("ascii") for path in folder.iterdir()})
    if emit == "ptx":
        described, _ = (json.loads(each.pop("f.launch.json")) for each in written)
        names = [parameter["name"] for parameter in described["parameters"]]
        assert len(set(names)) == len(names) and all(map(str.isidentifier, names)) and described["checks"] == [BAIT]
    odd, plain = ({name: skeleton(text) for name, text in each.items()} for each in written)
    assert odd == plain and {path.name for path in tmp_path.iterdir()} == {"odd", "plain"}
    if emit == "cuda" and shutil.which("cc"):
        subprocess.run(["cc", "-fsyntax-only", "-Werror", str(tmp_path / "odd" / "f.h")], check=True)


def test_the_command_line_prints_names_as_text(files, capsys):
    assert main(["run", str(files[0]), "--target", "sim", "--size", "m=5,n=7", "--validate"]) == 0
    assert main(["run", str(files[0]), "--target", "sim", "--size", "m=0,n=7"]) == 1
    printed = capsys.readouterr()
    assert is_harmless(printed.out + printed.err) and "#error bait" in printed.err


@pytest.mark.parametrize("field", ["name", "device", "numerics", "rewrites", "schedule", "machines"])
@pytest.mark.parametrize("version", [1, 2])
def test_the_text_of_a_tuning_file_is_only_shown(tmp_path, recwarn, field, version):
    document = json.loads(tuning_for_this_machine(version))
    entry = document["entries"][1]  # the simulator's
    match field:
        case "rewrites" if version == 1:
            entry["plan"]["rewrites"] = [BAIT]
        case "rewrites":
            entry["plan"]["rewrites"][0]["rule"] = BAIT
        case "schedule" if version == 1:
            entry["plan"]["kernels"][0]["schedule"] += BAIT
        case "schedule":
            entry["plan"]["kernels"][0]["schedule"][BAIT] = BAIT
        case "machines":
            document["machines"] = {BAIT: {BAIT: 1}, "": {"name": 1, "warp": 3}}
        case "device":
            entry |= {"device": BAIT, "inputs": BAIT, "search": BAIT, "default_plan": BAIT}
        case _:
            entry[field] = BAIT
    (path := tmp_path / "tuned.json").write_text(json.dumps(document))
    explanation = eg.compile(centred(), target="sim", tuning=path).specialize(m=200).explain()
    shown = "\n".join([explanation.text(source=True), explanation.html(), *(str(w.message) for w in recwarn)])
    assert is_harmless(shown) and "<script" not in explanation.html() and "\n#error" not in shown
    if field == "schedule":  # which the warning does not quote
        assert "is skipped, since the schedule of its kernel 1" in shown
    else:
        assert "../é" in shown or "..." in str(recwarn[0].message)
