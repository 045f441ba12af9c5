"""A user's type checker rejects mistakes, and accepts the examples. It needs pyright."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("pyright")
ROOT = Path(__file__).parents[1]


def errors(folder, *paths):
    """The file and line of each error."""
    (folder / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    output = subprocess.run([*command, *paths], cwd=folder, capture_output=True, text=True).stdout
    found = json.loads(output[output.index("{") :])["generalDiagnostics"]
    return [
        (Path(x["file"]).name, x["range"]["start"]["line"], x["message"])
        for x in found
        if x["severity"] == "error"
    ]


@pytest.mark.slow
def test_mistakes_are_rejected_and_examples_accepted(tmp_path):
    lines = [
        "import jaxext as jx",
        "jx.kernel(out_shape=(), grid=3), jx.atomic_add, jx.scan(max, 't', remat='3MiB')",
        "jx.kernel(out_shape=(), gird=3)",
        "jx.atomic_addd",
        "jx.scan(max, 't', remat=['nested'])",
        "jx.fuse(backend='gpu')",
    ]
    lines[1:] = (f"_ = {line}" for line in lines[1:])
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    (tmp_path / "mistakes.py").write_text("\n".join(lines))
    found = errors(tmp_path)
    assert [x for x in found if x[0] != "mistakes.py"] == []
    assert {line for _, line, _ in found} == {2, 3, 4, 5}


@pytest.mark.slow
def test_a_new_operation_fails_the_check_until_it_has_its_cases(tmp_path):
    shutil.copytree(ROOT / "jaxext", tmp_path / "jaxext")
    path = tmp_path / "jaxext/_compiler/ir/nodes.py"
    source, count = re.subn(
        r"^(PureOp\b.*= \(?)",
        r"class NewOp(_Nullary): ...\n\1NewOp | ",
        path.read_text(),
        flags=re.M,
    )
    assert count == 1
    path.write_text(source)
    found = errors(tmp_path, "jaxext/_compiler")
    missing = {name for name, _, message in found if "NewOp" in message and "Never" in message}
    assert missing >= {"printer.py", "verify.py", "evaluate.py", "rewrite.py", "writer.py"}
