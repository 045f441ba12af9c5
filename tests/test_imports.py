"""What the package imports, and what importing it does."""

import ast
import collections
import graphlib
import json
import os
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import pytest

import jaxext

PACKAGE = Path(jaxext.__file__).parent
BASE = ["primitives", "extend", "_compat"]
CHAINS = [
    *([top, "kernels", "_compiler", "_jaxprs", *BASE] for top in ("ops", "fusion", "testing")),
    ["budgets", "fusion", "loops", "_jaxprs", *BASE],
    ["budgets", "_compiler"],
    ["nn", "budgets", "loops", "axes", "_jaxprs", "_compat"],
    ["axes", "_meshes", "_compat"],
    ["kernels", "_meshes"],
    ["ops", "axes"],
]
BACK_ENDS = {"cpu", "xla", "triton", "debug"}


def imports():
    """Each module's dotted name, split, with that of everything that it imports."""
    for path in sorted(PACKAGE.rglob("*.py")):
        module = path.relative_to(PACKAGE.parent).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((module, tuple(alias.name.split("."))) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = module[: -node.level] if node.level else ()
                base += tuple(node.module.split(".")) if node.module else ()
                yield from ((module, (*base, alias.name)) for alias in node.names)


def test_imports_run_one_way():
    allowed = {(a, b) for chain in CHAINS for i, a in enumerate(chain) for b in chain[i:]}
    found = {(a[1], b[1]) for a, b in imports() if b[0] == "jaxext" and a[1][:2] != "__"}
    assert found and found <= allowed


def cycles():
    """Imports inside functions and for type checkers count too."""
    graph = {module[:-1] if module[-1] == "__init__" else module: set() for module, _ in imports()}
    for module, target in imports():
        module = module[:-1] if module[-1] == "__init__" else module
        target = target if target in graph else target[:-1]
        if target in graph and target != module:
            graph[module].add(target)
    found = []
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return found
        except graphlib.CycleError as error:
            found.append([".".join(module) for module in error.args[1]])
            graph[error.args[1][1]].remove(error.args[1][0])


def test_no_import_is_hidden_from_these_tests():
    """A module that is named by a string could close a cycle unseen."""
    by_string = re.compile(r"import_module\((?!\"(?!jaxext)\w)|__import__|sys\.modules\S*jaxext")
    found = {p for p in PACKAGE.rglob("*.py") if by_string.search(p.read_text("utf-8"))}
    assert found == {PACKAGE / "__init__.py", PACKAGE / "__main__.py"}  # Those are in no cycle.


@pytest.mark.slow
def test_no_import_cycle():
    assert cycles() == []


def test_the_compiler_imports_one_way():
    order = "hardware machine ir analysis frontend passes pipeline cutting costs ordering autodiff"
    order += " backends"
    rank = order.split().index
    inside = [(a[2], b[2]) for a, b in imports() if a[1:2] == b[1:2] == ("_compiler",)]
    assert inside and not [(a, b) for a, b in inside if rank(a) < rank(b)]


def test_loops_are_used_through_their_interface():
    outside = [
        b for a, b in imports() if a[1] not in ("loops", "__init__") and b[1:2] == ("loops",)
    ]
    assert {b[2] for b in outside} == {"interface"}


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")]
    names = [n.name for tree in trees for n in ast.walk(tree) if isinstance(n, ast.ClassDef)]
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []


def test_no_back_end_imports_another():
    inside = [(a, b) for a, b in imports() if a[2:3] == b[2:3] == ("backends",)]
    assert inside
    assert not [(a, b) for a, b in inside if b[3] in BACK_ENDS and a[3] not in (b[3], "__init__")]


def test_only_compat_touches_the_internals_of_jax():
    def touches(path):
        names = [
            getattr(node, field, None)
            for node in ast.walk(ast.parse(path.read_bytes()))
            for field in ("module", "name", "attr", "value")
        ]
        return any("_src" in name.split(".") for name in names if isinstance(name, str))

    assert [path.name for path in PACKAGE.rglob("*.py") if touches(path)] == ["_compat.py"]


def test_importing_changes_nothing_and_loads_no_compiler():
    code = """
import json, sys
import equinox, jax, jax.ad_checkpoint
from jax._src import core, xla_bridge
from jax._src.interpreters import mlir

def state():
    found = {("config", key): value for key, value in jax.config.values.items()}
    for name, module in list(sys.modules.items()):
        for attr, x in list(vars(module).items()) if name.startswith("jax._src") else ():
            if callable(x):
                found[name, attr] = x
            if isinstance(x, core.Primitive | type):
                found |= {(x, key): value for key, value in vars(x).items() if callable(value)}
            for i, table in enumerate([x, *x.values()] if isinstance(x, dict) else ()):
                if isinstance(table, dict):
                    rules = {k: v for k, v in table.items() if type(k) is core.Primitive}
                    found |= {(name, attr, i, key): rule for key, rule in rules.items()}
    return found

before, modules = state(), set(sys.modules)
known = {x for x in before.values() if isinstance(x, core.Primitive)}
import jaxext
after = state()
changed = [k for k in before if after.get(k) is not before[k] and after.get(k) != before[k]]
changed += [k for k in after if k not in before and len(k) == 4 and k[3] in known]
heavy = ("llvmlite", "triton", "pallas.", "backends.cpu", "_compiler.ir.builder")
loaded = [name for name in set(sys.modules) - modules if any(word in name + "." for word in heavy)]
loaded = [name for name in loaded if name != "jaxext.kernels.pallas"]
print(json.dumps([len(before), list(map(str, changed)), loaded, list(xla_bridge._backends)]))
"""
    env = os.environ | {"PYTHONPATH": str(PACKAGE.parent)}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert result.returncode == 0 and not result.stderr, result.stderr
    watched, changed, loaded, devices = json.loads(result.stdout)
    assert watched > 5000 and (changed, loaded, devices) == ([], [], [])


def load_compat():
    return runpy.run_path(str(PACKAGE / "_compat.py"))


@pytest.mark.parametrize(
    ("version", "warns"),
    [("0.10.1", 1), ("0.9.30", 1), ("0.13.0.dev2027", 1), ("1.0", 1), ("0.10.2", 0), ("0.12.9", 0)],
)
def test_one_warning_for_an_untested_jax(version, warns, monkeypatch):
    monkeypatch.setattr(jax, "__version__", version)
    with warnings.catch_warnings(record=True, action="always") as caught:
        load_compat()
    assert len(caught) == warns
    assert all(f"0.10.2 to 0.12.x, but this is jax {version}" in str(w.message) for w in caught)


def test_a_missing_internal_names_the_supported_versions(monkeypatch):
    monkeypatch.delattr("jax._src.interpreters.ad.fancy_transposes")
    ad = load_compat()["ad"]
    with pytest.raises(AttributeError, match=r"0.10.2 to 0.12.x.*ad.fancy_transposes"):
        _ = ad.fancy_transposes
    monkeypatch.delattr("jax._src.state.indexing.NDIndexer")
    with pytest.raises(ImportError, match="0.10.2 to 0.12.x.*NDIndexer"):
        load_compat()
