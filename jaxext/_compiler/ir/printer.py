"""The IR as text."""

from collections.abc import Iterable
from typing import assert_never

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Block, Buffer, ConstOp, KernelIR, Op, PlacedOp, Value
from jaxext._compiler.ir.source import UNKNOWN_LINE, source_line


def _type(x: Value | Buffer) -> str:
    return f"{x.dtype}[{','.join(map(str, x.shape))}]"


def mnemonic(op: Op) -> str:
    """The word by which the text and messages call an operation."""
    match op:
        case nodes.MapOp() | nodes.PrimitiveOp():
            return str(op.fn)
        case nodes.LoadOp():
            return "masked_load"
        case nodes.StoreOp():
            return "masked_store"
        case nodes.AtomicOp():
            return "atomic_rmw"
        case (
            nodes.ConstOp() | nodes.IotaOp() | nodes.ViewOp() | nodes.ReshapeOp() | nodes.DotOp()
            | nodes.ReduceOp() | nodes.HintOp() | nodes.PoolOp()
            | nodes.AllocOp() | nodes.SnapshotOp() | nodes.CallOp()
            | nodes.CasOp() | nodes.CheckOp() | nodes.PrintOp() | nodes.IfOp() | nodes.LoopOp()
        ):  # fmt: skip
            return type(op).__name__.removesuffix("Op").lower()
        case _:
            assert_never(op)


def first_line(kernel: KernelIR) -> str:
    """The first line of the user's code that is left in a kernel."""
    lines = (source_line(op.source) for op in kernel.ops)
    return next((line for line in lines if line != UNKNOWN_LINE), UNKNOWN_LINE)


class _Printer:
    def __init__(self, functions: Iterable[KernelIR]) -> None:
        self.functions = {x: f"{x.name}#{k}" for k, x in enumerate(functions)}
        self.names: dict[Value | Buffer, str] = {}
        self.lines: list[str] = []

    def name(self, x: Value | Buffer) -> str:
        if isinstance(x, Value) and not x.shape and isinstance(x.op, ConstOp):
            return str(x.op.value)
        stem = f"{x.name}@" if isinstance(x, Buffer) else "%"
        return self.names.setdefault(x, f"{stem}{len(self.names)}")

    def declare(self, items: Iterable[Value | Buffer]) -> str:
        return ", ".join(f"{self.name(x)}:{_type(x)}" for x in items)

    def block(self, block: Block, indent: str) -> None:
        for op in block.ops:
            if not isinstance(op, ConstOp) or op.result.shape:
                self.lines.append(indent + self.op(op))
            for k, inner in enumerate(op.blocks):
                head = f"{indent}{'else' if k else 'do'} {self.declare(inner.params)}"
                self.lines.append(head.rstrip())
                self.block(inner, indent + "  ")
        if block.results:
            self.lines.append(f"{indent}yield {', '.join(map(self.name, block.results))}")

    def op(self, op: Op) -> str:
        fields, words = nodes.attributes(op), [mnemonic(op)]
        for hidden in ("poison", "pairs", "access", "buffer", "function", "buffers"):
            fields.pop(hidden, None)
        if isinstance(op, nodes.MapOp | nodes.PrimitiveOp):
            del fields["fn"]
        if isinstance(op, PlacedOp):
            place, indices = op.place, [self.name(index) for index in op.place.indices]
            is_flat = isinstance(place, nodes.FlatPlace)
            at = indices[0] if is_flat else place.access.describe(indices)
            words.append(f"{self.name(place.buffer)}[{at}]")
            fields["mask"] = place.mask and self.name(place.mask)
        if isinstance(op, nodes.CallOp):
            words += [self.functions[op.function], *map(self.name, op.buffers)]
        words += map(self.name, op.args)
        if isinstance(op, nodes.ViewOp):
            words[-1] += f"[{op.access.describe(())}]"
        if isinstance(op, nodes.LocalOp):
            words.append(self.declare([op.buffer]))
        for key, value in fields.items():
            if value not in (None, (), False):
                words.append(f"{key}={value!r}" if key == "fmt" else f"{key}={value}")
        return (f"{self.declare(op.results)} = " if op.results else "") + " ".join(words)


def to_text(kernel: KernelIR) -> str:
    printer = _Printer(kernel.functions)
    for function, name in printer.functions.items():
        params = printer.declare([*function.inputs, *function.body.params])
        printer.lines.append(f"function {name}({params})")
        printer.block(function.body, "  ")
    inputs, outputs = printer.declare(kernel.inputs), printer.declare(kernel.outputs)
    printer.lines.append(f"kernel {kernel.name}({inputs}) -> ({outputs})")
    printer.lines.append(f"for {printer.declare(kernel.body.params) or '()'} in grid {kernel.grid}")
    printer.block(kernel.body, "  ")
    return "\n".join(printer.lines)
