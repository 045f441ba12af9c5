"""The base of every pass: copy a kernel through a builder, changing what a subclass overrides."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxext._compiler.ir.builder import Builder
from jaxext._compiler.ir.nodes import I32, PURE, WRITES, Block, Buffer, Kernel, Op, Place, Value


class Rewriter:
    """`env` maps the old values and buffers to the new. A buffer that is not there stays."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.b = Builder(set(kernel.inputs) - set(kernel.outputs))
        self.env: collections.ChainMap[Any, Any] = collections.ChainMap()

    def run(self, **changes: Any) -> Kernel:
        """The new kernel, with these changes to its fields."""
        with self.b.program(changes.get("grid", self.kernel.grid)) as body:
            self.program(self.b.program_ids)
        return sweep(self.kernel.replace(body=body, settled=frozenset(self.b.constant), **changes))

    def program(self, ids: Sequence[Value]) -> None:
        self.block(self.kernel.body, self.known_ids(ids))

    def known_ids(self, ids: Sequence[Value]) -> list[Value]:
        return [x if x.bounds[1] else self.b.const(0, I32) for x in ids]

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self.env = self.env.new_child()
        try:
            yield
        finally:
            self.env = self.env.parents

    def values(self, old: Iterable[Value]) -> list[Value]:
        return [self.env[x] for x in old]

    def buffer(self, old: Buffer) -> Buffer:
        return self.env.get(old, old)

    def place(self, old: Place, buffer: Buffer | None = None) -> Place:
        mask = old.mask and self.env[old.mask]
        buffer = buffer or self.buffer(old.buffer)
        return self.b.place(buffer, old.access, self.values(old.indices), mask)

    def block(self, block: Block, params: Sequence[Value]) -> list[Value]:
        self.env.update(zip(block.params, params))
        self.ops(block.ops)
        return self.values(block.results)

    def ops(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.b.source = op.source
            self.env.update(zip(op.results, self.visit(op)))

    def visit(self, op: Op) -> Sequence[Value]:
        """Build what replaces an operation, and return its results."""
        args = self.values(op.args)
        if op.kind == "if":
            then, otherwise = (lambda block=block: self.block(block, ()) for block in op.blocks)
            return self.b.branch(args[0], then, otherwise)
        if op.kind == "loop":
            return self.loop(op, args[1:], lambda i, state: self.block(op.blocks[0], [i, *state]))
        if op.kind == "alloc":
            old = op.attrs["buffer"]
            self.env[old] = (
                self.b.snapshot(args[0]) if args
                else self.b.alloc(old.name, old.shape, old.dtype, op.attrs["zeroed"])
            )  # fmt: skip
            return ()
        return rebuild(self.b, op, args, op.at and self.place(op.at))

    def loop(self, op: Op, carries: Sequence[Value], body: Callable[..., Any]) -> Sequence[Value]:
        """A loop with the trip count of `op`."""
        return self.b.loop(None if op.attrs["conditional"] else self.env[op.args[0]], carries, body)


def sweep(kernel: Kernel) -> Kernel:
    """Drop, in place, the unused values that a builder leaves behind as it simplifies."""
    _sweep(kernel.body, set())
    return kernel.replace()


def _sweep(block: Block, used: set[Value]) -> None:
    used.update(block.results)
    kept = []
    for op in reversed(block.ops):
        if op.blocks or op.kind in WRITES or not op.results or not used.isdisjoint(op.results):
            kept.append(op)
            used.update(op.operands)
            for inner in op.blocks:
                _sweep(inner, used)
    block.ops = kept[::-1]


def rebuild(b: Builder, op: Op, args: Sequence[Value], place: Any = None) -> Sequence[Value]:
    """An operation without blocks, on new operands."""
    attrs, types = op.attrs, [x.type for x in op.results]
    match op.kind:
        case "view":
            return [b.view(args[0], attrs["access"])]
        case "reshape":
            return [b.reshape(args[0], types[0].shape)]
        case "map" if attrs["fn"] == "convert":
            return [b.convert(args[0], types[0].dtype)]
        case "map":
            return [b.map(attrs["fn"], *args, dtype=types[0].dtype)]
        case "load":
            return [b.load(place, args[0], **attrs)]
        case "store":
            b.store(place, args[0], **attrs)
            return []
        case "atomic" if op.results:
            return [b.atomic(attrs["fn"], place, args[0], attrs["reverse"], attrs["poison"])]
        case "atomic":
            b.accumulate(attrs["fn"], place, args[0], attrs["reverse"])
            return []
        case "cas":
            return [b.cas(place, *args)]
    if op.kind in PURE:
        return b.pure(op.kind, args, types, **attrs)
    return b.append(op.kind, args, types, place, **attrs)


class _Sequence(Rewriter):
    def __init__(self, kernel: Kernel, axes: Sequence[int], shared: Sequence[Op]) -> None:
        super().__init__(kernel)
        self.axes, self.shared = sorted(axes), shared

    def program(self, ids: Sequence[Value]) -> None:
        self.ops(self.shared)
        body = self.kernel.body
        body = Block(body.params, [op for op in body.ops if op not in self.shared])

        def nest(ids: list[Value], axes: list[int]) -> Sequence[Value]:
            if not axes:
                return self.block(body, ids)
            at = axes[0]
            inner = lambda i, _: nest([*ids[:at], i, *ids[at:]], axes[1:])
            return self.b.loop(self.kernel.grid[at], (), inner)

        nest(self.known_ids(ids), self.axes)


def sequence(kernel: Kernel, axes: Sequence[int], shared: Sequence[Op] = ()) -> Kernel:
    """Turn these axes of the grid into loops. The `shared` allocations live on along them."""
    grid = tuple(n for axis, n in enumerate(kernel.grid) if axis not in axes)
    return _Sequence(kernel, axes, shared).run(grid=grid) if axes else kernel
