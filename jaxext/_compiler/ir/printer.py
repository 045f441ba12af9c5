"""The IR as text."""

from typing import Any

from jaxext._compiler.ir.nodes import Block, Buffer, Kernel, Op, Value


def _type(x: Value | Buffer) -> str:
    return f"{x.dtype}[{','.join(map(str, x.shape))}]"


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Any, str] = {}
        self.lines: list[str] = []

    def name(self, x: Value | Buffer) -> str:
        if isinstance(x, Value) and not x.shape and (op := x.made_by("const")):
            return str(op.attrs["value"])
        stem = f"{x.name}@" if isinstance(x, Buffer) else "%"
        return self.names.setdefault(x, f"{stem}{len(self.names)}")

    def declare(self, items: Any) -> str:
        return ", ".join(f"{self.name(x)}:{_type(x)}" for x in items)

    def block(self, block: Block, indent: str) -> None:
        for op in block.ops:
            if op.kind != "const" or op.results[0].shape:
                self.lines.append(indent + self.op(op))
            for inner, word in zip(op.blocks, ("do", "else")):
                self.lines.append(f"{indent}{word} {self.declare(inner.params)}".rstrip())
                self.block(inner, indent + "  ")
        if block.results:
            self.lines.append(f"{indent}yield {', '.join(map(self.name, block.results))}")

    def op(self, op: Op) -> str:
        attrs = {k: v for k, v in op.attrs.items() if v not in (None, (), False) and k != "poison"}
        kind = {"load": "masked_load", "store": "masked_store", "atomic": "atomic_rmw"}.get(op.kind)
        words = [str(attrs.pop("fn")) if op.kind in ("map", "call") else kind or op.kind]
        if op.at:
            indices = [self.name(index) for index in op.at.indices]
            words.append(f"{self.name(op.at.buffer)}[{op.at.access.describe(indices)}]")
            attrs |= {"mask": self.name(op.at.mask)} if op.at.mask else {}
        words += map(self.name, op.args)
        if op.kind == "view":
            words[-1] += f"[{attrs.pop('access').describe(())}]"
        if op.kind == "alloc":
            words.append(self.declare([attrs.pop("buffer")]))
        words += [
            f"{key}={value!r}" if key == "fmt" else f"{key}={value}" for key, value in attrs.items()
        ]
        return (f"{self.declare(op.results)} = " if op.results else "") + " ".join(words)


def to_text(kernel: Kernel) -> str:
    printer = _Printer()
    inputs, outputs = printer.declare(kernel.inputs), printer.declare(kernel.outputs)
    printer.lines.append(f"kernel {kernel.name}({inputs}) -> ({outputs})")
    printer.lines.append(f"for {printer.declare(kernel.body.params) or '()'} in grid {kernel.grid}")
    printer.block(kernel.body, "  ")
    return "\n".join(printer.lines)
