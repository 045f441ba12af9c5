"""The data structures of the tile IR.

A kernel is a block of operations that runs once for each point of a grid. Values are immutable
tiles of static shape, and buffers are the only memory. These are all the kinds of operation:

| Kind | Arguments | Attributes | Meaning |
| --- | --- | --- | --- |
| `const` | | `value` | a `Constant` |
| `iota` | | | `0, 1, ...` along one axis |
| `view` | `x` | `access` | a broadcast, transpose, slice or reversal of `x` |
| `reshape` | `x` | | `x` in row-major order |
| `map` | any | `fn` | an elementwise function. Arguments are scalars, or broadcast at equal rank |
| `reduce` | `x` | `fn`, `axes` | `fn` over the axes |
| `dot` | `a, b` | `precision` | `a[..., m, k] @ b[..., k, n]` |
| `hint` | `x` | `name`, `values` | `x`, with a promise for Triton |
| `call` | any | `fn` | any other pure JAX primitive |
| `alloc` | `[init]` | `buffer`, `zeroed` | a program's own buffer. With `init`, it is read-only |
| `load` | `other` | `poison`, `hints` | read the place |
| `store` | `x` | `hints` | write the place. The last live lane wins |
| `atomic` | `x` | `fn`, `reverse`, `poison` | it has a result only if the old values are used |
| `cas` | `expected, x` | | compare and swap |
| `if` | `predicate` | | one of two blocks |
| `loop` | `count, *carries` | `conditional` | see below |
| `print` | any | `fmt` | `debug_print` |
| `check` | `*program ids` | | for `debug`: the place's live lanes must be in range |

A loop's block takes the iteration's number and the carries, and returns the carries. It runs
`count` times or, if `conditional`, for as long as the first carry is true.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxext.primitives.access import Access

if TYPE_CHECKING:
    from jaxext._compiler.ir.affine import Form

BOOL, I32, I64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
F32 = np.dtype(np.float32)
PURE = frozenset({"const", "iota", "view", "reshape", "map", "reduce", "dot", "hint", "call"})
WRITES = frozenset({"store", "atomic", "cas"})

_serial = itertools.count()


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


class _Shaped:
    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.size = math.prod(self.shape)
        self.level = 0  # How many blocks deep it is defined.

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@functools.cache
def _range_of(dtype: np.dtype) -> tuple[int, int]:
    return (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if dtype.kind in "iu" else (0, 1)


class Value(_Shaped):
    """A tile. For integers and bools, `bounds` holds every element and `form` may describe it."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        super().__init__(shape, dtype)
        self.serial = next(_serial)
        self.op: Op | None = None
        self.form: Form | None = None
        self.bounds = _range_of(self.dtype)

    def made_by(self, kind: str, fn: str | None = None) -> "Op | None":
        """The operation that defines this value, if it is of this kind."""
        op = self.op
        return op if op and op.kind == kind and fn in (None, op.attrs.get("fn")) else None


class Buffer(_Shaped):
    """A row-major array in memory."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        super().__init__(shape, dtype)
        self.name = name


class Constant:
    """An array that compares by its bits."""

    def __init__(self, array: Any) -> None:
        self.array = np.asarray(array)
        self._key = self.array.shape, self.array.dtype, self.array.tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __str__(self) -> str:
        return " ".join(str(self.array).split())


@dataclasses.dataclass(frozen=True)
class Place:
    """The cells of a buffer that a memory operation touches."""

    buffer: Buffer
    access: Access
    indices: tuple[Value, ...] = ()
    mask: Value | None = None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.indices if self.mask is None else (*self.indices, self.mask)

    @property
    def is_inside(self) -> bool:
        """Whether every lane is known to be in range."""
        lanes = self.access.shape
        return all(dim.inside(lanes, n) for dim, n in zip(self.access.dims, self.buffer.shape))

    @property
    def is_whole(self) -> bool:
        """Whether it is every cell of the buffer, in order."""
        return self.mask is None and self.access == canonical(Access.whole(self.buffer.shape))


@dataclasses.dataclass(eq=False)
class Block:
    params: tuple[Value, ...]
    ops: "list[Op]"
    results: tuple[Value, ...] = ()

    def walk(self, parents: "tuple[Op, ...]" = ()) -> "Iterator[tuple[Op, tuple[Op, ...]]]":
        """Every operation in order, with the loops and branches around it."""
        for op in self.ops:
            yield op, parents
            for block in op.blocks:
                yield from block.walk((*parents, op))


@dataclasses.dataclass(eq=False)
class Op:
    kind: str
    args: tuple[Value, ...]
    results: tuple[Value, ...]
    attrs: Mapping[str, Any]
    at: Place | None = None
    blocks: tuple[Block, ...] = ()
    source: Any = None  # The traceback of the user's code.

    @property
    def place(self) -> Place:
        assert self.at is not None, f"{self.kind} touches no memory"
        return self.at

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.args if self.at is None else (*self.args, *self.at.operands)

    @property
    def reads(self) -> bool:
        """Whether its result comes from memory."""
        return self.at is not None and bool(self.results)

    def free_values(self) -> list[Value]:
        """The values from outside that its blocks use."""
        used, bound = {}, set()
        for op, _ in Block((), [self]).walk():
            bound.update(op.results, *(block.params for block in op.blocks))
            used.update(dict.fromkeys(op.operands if op is not self else ()))
            used.update(dict.fromkeys(v for block in op.blocks for v in block.results))
        return [value for value in used if value not in bound]


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A body whose parameters are the program ids.

    An output starts as zeros, unless it is an input too. No other input is written.
    """

    name: str
    grid: tuple[int, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: Block
    backend: str | None = None
    options: tuple[tuple[str, Any], ...] = ()
    settled: frozenset[Buffer] | None = None  # After a pass: the buffers that it took as constant.

    def replace(self, **changes: Any) -> "Kernel":
        return dataclasses.replace(self, **changes)

    @functools.cached_property
    def uses(self) -> Mapping[Buffer, list[tuple[Op, tuple[Op, ...]]]]:
        """The memory operations on each buffer, with the loops and branches around them."""
        uses: dict[Buffer, list[Any]] = {buffer: [] for buffer in self.inputs + self.outputs}
        for op, parents in self.body.walk():
            if op.kind == "alloc":
                uses[op.attrs["buffer"]] = []
            elif op.at is not None and op.kind != "check":
                uses[op.at.buffer].append((op, parents))
        return uses

    @functools.cached_property
    def prints(self) -> bool:
        return any(op.kind == "print" for op, _ in self.body.walk())

    @property
    def programs(self) -> int:
        return math.prod(self.grid)


@functools.lru_cache(maxsize=2**14)
def canonical(access: Access) -> Access:
    """The same access, with no stride on an axis of length 1."""
    dims = [
        dataclasses.replace(
            dim, strides=tuple(s * (n > 1) for s, n in zip(dim.strides, access.shape))
        )
        for dim in access.dims
    ]
    return Access(access.shape, tuple(dims))


@functools.cache
def _is_inexact(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, np.inexact))


def is_inexact(x: Value | Buffer) -> bool:
    return _is_inexact(x.dtype)


def is_narrow(dtype: np.dtype) -> bool:
    """Whether it is a float of fewer than 32 bits."""
    return dtype.itemsize < 4 and bool(jnp.issubdtype(dtype, np.floating))
