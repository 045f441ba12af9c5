"""Every Python block in the manual and in the docstrings runs, and every link leads somewhere."""

import ast
import importlib.util
import os
import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path
from urllib.parse import unquote

import jax
import jax.numpy as jnp
import pytest

import jaxext as jx

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def python_blocks(text, first_line=1):
    """Each block, after enough blank lines for a traceback to give its true line numbers."""
    return [
        "\n" * (first_line - 1 + text.count("\n", 0, match.start(3))) + textwrap.dedent(match[3])
        for match in FENCE.finditer(text)
        if match[2] == "python"
    ]


def docstring_examples():
    for path in sorted(ROOT.glob("jaxext/**/*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                text = ast.get_docstring(node, clean=False)
                if text and (blocks := python_blocks(text, node.body[0].lineno)):
                    yield pytest.param(path, blocks, id=getattr(node, "name", name_of(path)))


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs blocks in one new module, in an empty folder."""

    def run(path, blocks, **given):
        module = types.ModuleType("snippet")
        vars(module).update(given)
        monkeypatch.setitem(sys.modules, "snippet", module)
        monkeypatch.chdir(tmp_path)
        for block in blocks:
            exec(compile(block, str(path), "exec"), vars(module))
        jax.effects_barrier()

    return run


def scripts():
    """The blocks of a page follow on from each other, but each recipe stands alone."""
    for page in PAGES:
        blocks = python_blocks(page.read_text("utf-8"))
        groups = [[x] for x in blocks] if page.name == "recipes.md" else [blocks] if blocks else []
        marks = () if page.name == "README.md" else pytest.mark.slow
        for k, group in enumerate(groups):
            yield pytest.param(page, group, id=f"{name_of(page)}-{k}", marks=marks)


@pytest.mark.parametrize("page, blocks", list(scripts()))
def test_page_runs(page, blocks, tmp_path):
    """It runs in a new process, with none of the tests' settings."""
    for library in re.findall(r"^import (numpyro|mujoco)$", "".join(blocks), re.MULTILINE):
        if not importlib.util.find_spec(library):
            pytest.skip(f"{library} is not installed")
    env = {k: x for k, x in os.environ.items() if k not in ("XLA_FLAGS", "JAXEXT_VERIFY_IR")}
    env["PYTHONPATH"] = str(Path(jx.__file__).parents[1])
    (script := tmp_path / "page.py").write_text("".join(x.lstrip("\n") for x in blocks), "utf-8")
    run = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True)
    assert run.returncode == 0, run.stderr.decode(errors="replace")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_fence_is_malformed(page):
    text = page.read_text("utf-8")
    assert len(python_blocks(text)) == len(re.findall(r"^ *```py", text, re.MULTILINE))


@pytest.mark.parametrize("path, blocks", list(docstring_examples()))
def test_docstring_runs(run, path, blocks):
    run(path, blocks, jax=jax, jnp=jnp, jx=jx)


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if not re.match(r"\w+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(link)
    assert not broken


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_named_source_files_exist(page):
    sources = [
        path.as_posix()
        for folder in ("jaxext", "examples", "benchmarks", "tests", ".ci")
        for path in (ROOT / folder).rglob("*.py")
    ]
    named = re.findall(r"(?<![\w/.])\w+/[\w/]+\.py\b", page.read_text("utf-8"))
    assert not [name for name in named if not any(x.endswith(f"/{name}") for x in sources)]
