"""Explain the common mistakes in a kernel's body, where JAX's own message would not."""

import ast
import contextlib
import re
import traceback
import types
from collections.abc import Iterator

import jax

from jaxext._jaxprs.calls import is_users
from jaxext.primitives.indexing import is_ref

_ABOUT_REFS = re.compile(r"\bRef\b|AbstractRef|Tracer")


class _Line:
    """The innermost line of the user's code in a traceback, which may be rewritten as advice."""

    def __init__(self, tb: types.TracebackType | None) -> None:
        self.where, self.text, self.refs = "an unknown line", "", set()
        for frame, number in traceback.walk_tb(tb):
            if is_users(file := frame.f_code.co_filename, with_ops=True):
                self.where = f"{file}:{number}"
                self.text = traceback.FrameSummary(file, number, "").line or ""
                self.refs = {name for name, x in frame.f_locals.items() if is_ref(x)}
        self.tree = ast.Module([], [])
        with contextlib.suppress(SyntaxError):  # It is a part of a longer statement.
            self.tree = ast.parse(f"{self.text} ..." if self.text.endswith(":") else self.text)

    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.tree))

    def rewritten(self, node: ast.expr, text: str) -> str:
        line = self.text.encode()  # Columns count bytes.
        return (line[: node.col_offset] + text.encode() + line[node.end_col_offset :]).decode()


def _unread_ref(line: _Line) -> str | None:
    used_as_refs = set()
    for node in line.nodes():
        match node:
            case ast.Subscript() | ast.Attribute(attr="at" | "shape" | "dtype" | "ndim" | "size"):
                used_as_refs.add(node.value)
            case ast.Call() if re.search("load|store|swap|atomic|len", ast.unparse(node.func)):
                used_as_refs.update(node.args[:1])
    for node in line.nodes():
        if isinstance(node, ast.Name) and node.id in line.refs and node not in used_as_refs:
            fixed = line.rewritten(node, f"{node.id}[...]")
            return f"`{node.id}` is a ref, not an array. Read it first: `{fixed}`."
    return None


def _traced_slice(line: _Line) -> str | None:
    for node in line.nodes():
        if isinstance(node, ast.Slice) and any(
            isinstance(part, ast.Name | ast.Call | ast.Subscript)
            for bound in (node.lower, node.upper)
            for part in (ast.walk(bound) if bound else ())
        ):
            start, size = ast.unparse(node.lower) if node.lower else "0", "size"
            if isinstance(node.upper, ast.BinOp) and ast.unparse(node.upper.left) == start:
                size = ast.unparse(node.upper.right)
            fixed = line.rewritten(node, f"jx.ds({start}, {size})")
            return f"A slice needs Python integers. For a traced start and a fixed size: `{fixed}`."
    return None


def _needs_a_number(line: _Line, error: Exception) -> str:
    cause = "A value that the kernel computes is not known while Python runs the body."
    first = line.tree.body[0] if line.tree.body else None
    files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
    if any("indexing" in file for file in files) and (advice := _traced_slice(line)):
        return advice
    if isinstance(first, ast.For) and isinstance(first.iter, ast.Call):
        bounds = ["0", *map(ast.unparse, first.iter.args[:2])][-2:]
        body = f"lambda {ast.unparse(first.target)}, carry: ..."
        loop = f"jax.lax.fori_loop({', '.join(bounds)}, {body}, init)"
        return f"{cause} Write the loop as `{loop}`."
    if isinstance(first, ast.While):
        return f"{cause} Write the loop as `jax.lax.while_loop(condition, body, init)`."
    if isinstance(error, jax.errors.TracerBoolConversionError):
        tests = (node.test for node in line.nodes() if isinstance(node, ast.If | ast.IfExp))
        test = next(map(ast.unparse, tests), "condition")
        return (
            f"{cause} Put the branch in a function under `@jx.when({test})`, or choose a value "
            f"with `jnp.where({test}, a, b)`. Combine conditions with `&` and `|`."
        )
    return f"{cause} Use `jax.numpy` on it, and pass what must be a Python number as a keyword."


def _other_dtype(line: _Line, message: str) -> str | None:
    if not (found := re.search(r"Invalid dtype.*Ref dtype: (\w+)\. Value \w+: (\w+)", message)):
        return None
    ref, fixed = "the ref", f"value.astype(jnp.{found[1]})"
    for node in line.nodes():
        if isinstance(node, ast.Assign | ast.AugAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Subscript):
                name = ast.unparse(target.value)
                cast_ = f"({ast.unparse(node.value)}).astype({name}.dtype)"
                ref, fixed = f"`{name}`", line.rewritten(node.value, cast_)
    return f"The value is {found[2]}, but {ref} holds {found[1]}. Cast it: `{fixed}`."


def _advice(line: _Line, error: Exception) -> str | None:
    message = str(error)
    if isinstance(error, jax.errors.JAXTypeError):
        is_ref_test = "Ref{" in message.partition("\n")[0]
        return (is_ref_test and _unread_ref(line)) or _needs_a_number(line, error)
    if re.search("[Ss]lice (entries|indices)", message) and (advice := _traced_slice(line)):
        return advice
    if advice := _other_dtype(line, message):
        return advice
    return _unread_ref(line) if _ABOUT_REFS.search(message) else None


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Put the user's line and the corrected code in front of an error. Its class stays."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        line = _Line(error.__traceback__)
        if advice := _advice(line, error):
            original = str(error).partition("\n")[0].strip()
            error.args = (
                f"{name}: at {line.where}, `{line.text}`. {advice}\nJAX says: {original}",
            )
        raise
