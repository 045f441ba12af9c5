"""Turn complex values into pairs of real ones. A complex buffer gets a last dimension of 2."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxext._compiler.analysis.ownership import is_owned, shared_axes
from jaxext._compiler.frontend.importer import apply
from jaxext._compiler.ir.nodes import BOOL, Block, Buffer, Kernel, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter, rebuild, sequence
from jaxext._compiler.ir.source import Unsupported
from jaxext.primitives.access import Access, Dim

CALLS = ("real", "imag", "complex", "conj")


def _multiply(a: Any, b: Any, c: Any, d: Any) -> Any:
    return a * c - b * d, a * d + b * c


def _divide(a: Any, b: Any, c: Any, d: Any) -> Any:
    scale = jnp.maximum(jnp.abs(c), jnp.abs(d))
    x, y = c / scale, d / scale
    norm = c * x + d * y
    parts = (a * x + b * y) / norm, (b * x - a * y) / norm
    return [jnp.where(scale == 0, z / scale, part) for z, part in zip((a, b), parts)]


def _exp(a: Any, b: Any) -> Any:
    return jnp.exp(a) * jnp.cos(b), jnp.where(b == 0, b, jnp.exp(a) * jnp.sin(b))


def _log(a: Any, b: Any) -> Any:
    return jnp.log(jnp.hypot(a, b)), jnp.arctan2(b, a)


def _expm1(a: Any, b: Any) -> Any:
    return jnp.expm1(a) * jnp.cos(b) - 2 * jnp.sin(b / 2) ** 2, _exp(a, b)[1]


def _log1p(a: Any, b: Any) -> Any:
    far, angle = _log(1 + a, b)
    return jnp.where(jnp.hypot(a, b) < 0.5, jnp.log1p(a * (2 + a) + b * b) / 2, far), angle


def _pow(a: Any, b: Any, c: Any, d: Any) -> Any:
    x, y = _exp(*_multiply(c, d, *_log(a, b)))
    one, zero = (c == 0) & (d == 0), (a == 0) & (b == 0) & (c > 0)
    return jnp.where(one, 1, jnp.where(zero, 0, x)), jnp.where(one | zero, 0, y)


def _sign(a: Any, b: Any) -> Any:
    size = jnp.hypot(a, b)
    return [jnp.where(size == 0, 0, part / size) for part in (a, b)]


def _product(a: Any, b: Any, axes: tuple[int, ...]) -> Any:
    shape = [n for axis, n in enumerate(a.shape) if axis not in axes]
    rows = [jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, *shape) for x in (a, b)]
    step = lambda total, row: (_multiply(*total, *row), None)
    return lax.scan(step, tuple(x[0] for x in rows), [x[1:] for x in rows])[0]


def _matches(a: Any, b: Any, c: Any, d: Any) -> Any:
    return ((a == c) & (b == d)) | (((a != a) | (b != b)) & ((c != c) | (d != d)))


def _sqrt(a: Any, b: Any) -> Any:
    large = jnp.sqrt((jnp.hypot(a, b) + jnp.abs(a)) / 2)
    small = jnp.where(large == 0, 0, jnp.abs(b) / (2 * large))
    return jnp.where(a >= 0, large, small), jnp.copysign(jnp.where(a >= 0, small, large), b)


def _tanh(a: Any, b: Any) -> Any:
    return _divide(jnp.tanh(a), jnp.tan(b), jnp.ones_like(a), jnp.tanh(a) * jnp.tan(b))


#: Each takes the real and imaginary parts of its arguments.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": jnp.hypot,
    "add": lambda a, b, c, d: (a + c, b + d),
    "cos": lambda a, b: (jnp.cos(a) * jnp.cosh(b), -jnp.sin(a) * jnp.sinh(b)),
    "div": _divide,
    "eq": lambda a, b, c, d: (a == c) & (b == d),
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "mul": _multiply,
    "ne": lambda a, b, c, d: (a != c) | (b != d),
    "neg": lambda a, b: (-a, -b),
    "pow": _pow,
    "rsqrt": lambda a, b: _divide(jnp.ones_like(a), jnp.zeros_like(a), *_sqrt(a, b)),
    "select": lambda p, a, b, c, d: (jnp.where(p, a, c), jnp.where(p, b, d)),
    "sign": _sign,
    "sin": lambda a, b: (jnp.sin(a) * jnp.cosh(b), jnp.cos(a) * jnp.sinh(b)),
    "sqrt": _sqrt,
    "stop_gradient": lambda a, b: (a, b),
    "sub": lambda a, b, c, d: (a - c, b - d),
    "tanh": _tanh,
}


def _is_complex(x: Value | Buffer) -> bool:
    return x.dtype.kind == "c"


def _real_dtype(x: Value | Buffer) -> np.dtype:
    return np.dtype(f"f{x.dtype.itemsize // 2}")


def _paired(buffer: Buffer) -> Buffer:
    return Buffer(buffer.name, (*buffer.shape, 2), _real_dtype(buffer))


class _Split(Rewriter):
    """`env` maps a complex value to the tuple of its parts."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.env.update((b, _paired(b)) for b in kernel.inputs + kernel.outputs if _is_complex(b))
        self.b.constant |= set(map(self.buffer, self.b.constant))

    def _flat(self, parts: Sequence[Any]) -> list[Value]:
        return [x for part in parts for x in (part if isinstance(part, tuple) else (part,))]

    def _group(self, like: Sequence[Value], flat: Sequence[Value]) -> list[Any]:
        rest = iter(flat)
        return [(next(rest), next(rest)) if _is_complex(x) else next(rest) for x in like]

    def _part(self, place: Place, k: int) -> Place:
        access = Access(
            place.access.shape, (*place.access.dims, Dim(k, (0,) * len(place.access.shape)))
        )
        return self.place(Place(place.buffer, access, place.indices, place.mask))

    def visit(self, op: Op) -> Sequence[Any]:
        b, args = self.b, self.values(op.args)
        if op.blocks:
            return self._group(op.results, self._control(op, self._flat(args)))
        if op.kind == "alloc" and _is_complex(old := op.attrs["buffer"]):
            self.env[old] = b.alloc(old.name, *_paired(old).type, op.attrs["zeroed"])
            for k, x in enumerate(self._flat(args)):
                b.store(self._part(Place(old, Access.whole(old.shape)), k), x)
            return ()
        if not any(map(_is_complex, (*op.args, *op.results))):
            return super().visit(op)
        if op.kind == "print":
            pairs = tuple(map(_is_complex, op.args))
            return b.append("print", self._flat(args), (), fmt=op.attrs["fmt"], pairs=pairs)
        return self._group(op.results, self._split(op, args))

    def _control(self, op: Op, args: Sequence[Value]) -> Sequence[Value]:
        def run(block: Block, params: Sequence[Value] = ()) -> list[Value]:
            return self._flat(self.block(block, self._group(block.params, params)))

        if op.kind == "if":
            return self.b.branch(args[0], *(lambda block=block: run(block) for block in op.blocks))
        return self.loop(op, args[1:], lambda i, state: run(op.blocks[0], [i, *state]))

    def _split(self, op: Op, args: list[Any]) -> Sequence[Value]:
        b, fn, out = self.b, str(op.attrs.get("fn")), (*op.results, *op.args)[0]
        if op.kind in ("load", "store", "atomic"):
            found = [rebuild(b, op, [x], self._part(op.place, k)) for k, x in enumerate(args[0])]
            return [x for results in found for x in results]
        if op.kind == "cas" and not out.shape and is_owned(self.kernel, op.place.buffer):
            places = [self._part(op.place, k) for k in range(2)]
            old = [b.load(place) for place in places]
            (hit,) = apply(b, _matches, *old, *args[0])
            for place, x, new in zip(places, old, args[1]):
                b.store(place, b.select(hit, new, x))
            return old
        match op.kind, fn, self._flat(args):
            case "const", _, _:
                array = op.attrs["value"].array
                return [b.const(part, part.dtype) for part in (array.real, array.imag)]
            case "view" | "reshape", _, parts:
                return [rebuild(b, op, [x])[0] for x in parts]
            case "reduce", "add", parts:
                return [b.reduce("add", x, op.attrs["axes"]) for x in parts]
            case "reduce", "mul", parts:
                return apply(b, lambda x, y: _product(x, y, op.attrs["axes"]), *parts)
            case "dot", _, [p, q, r, s]:
                dot = lambda x, y: b.dot(x, y, _real_dtype(out), op.attrs["precision"])
                return [b.map("sub", dot(p, r), dot(q, s)), b.map("add", dot(p, s), dot(q, r))]
            case "call", "real" | "imag", parts:
                return [parts[fn == "imag"]]
            case "call", "complex", parts:
                return [b.broadcast(x, out.shape) for x in parts]
            case "call", "conj", [x, *rest]:
                return [x, b.map("neg", rest[0]) if rest else b.zeros(x)]
            case "map", "convert", [x, y] if out.dtype == BOOL:
                return [b.map("or", b.convert(x, BOOL), b.convert(y, BOOL))]
            case "map", "convert", [x, *rest]:
                return [b.convert(part, _real_dtype(out)) for part in (x, *(rest or [b.zeros(x)]))]
            case "map", _, parts if fn in FUNCTIONS:
                return [b.broadcast(x, out.shape) for x in apply(b, FUNCTIONS[fn], *parts)]
        raise Unsupported(f"`{op.attrs.get('fn', op.kind)}` of complex numbers", op.source)


def split_complex(kernel: Kernel) -> Kernel:
    """The kernel on real buffers with the same bytes, in the same order."""
    values = [x for op, _ in kernel.body.walk() for x in op.results]
    if not any(map(_is_complex, [*values, *kernel.uses])):
        return kernel
    for buffer in filter(_is_complex, kernel.outputs):  # Two cells cannot swap atomically.
        if any(op.kind == "cas" for op, _ in kernel.uses[buffer]):
            kernel = sequence(kernel, sorted(shared_axes(kernel, buffer)))
    rewriter = _Split(kernel)
    inputs, outputs = (
        tuple(map(rewriter.buffer, group)) for group in (kernel.inputs, kernel.outputs)
    )
    return rewriter.run(inputs=inputs, outputs=outputs)
