"""A kernel as a Python module of Triton code, with all that its launch must know."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxext._compiler.analysis import ownership
from jaxext._compiler.backends.triton import library, pipeline, tiles
from jaxext._compiler.backends.triton.barriers import place_barriers
from jaxext._compiler.backends.triton.memory import MemoryWriter
from jaxext._compiler.backends.triton.passes.shapes import MAX_ELEMENTS, padded_size
from jaxext._compiler.backends.triton.storage import Storage
from jaxext._compiler.ir.nodes import Buffer, KernelIR, loops_among
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.ir.types import I32, I64
from jaxext._compiler.ir.verify import verify

#: The most programs in a launch. AMD counts all their threads, up to 1024 each, in 32 bits.
MAX_LAUNCHED = 2**21
#: The bytes of local buffers over all launched programs. Past it, each takes several turns.
MAX_WORKSPACE = 2**28
#: Triton may compute a value twice, in two layouts. Unfused, both copies round alike.
#: And like XLA's, NVIDIA's maths functions must not flush subnormals to zero.
COMPILER_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
#: Triton's vector loads need addresses that are multiples of this many cells.
_ALIGNMENT = 16
#: Python compiles 20 nested blocks, and the grid and an ordered write may each need one.
_MOST_LOOPS = 18


class Parameter(NamedTuple):
    """A pointer that the kernel takes. Its `role` is one of these, in the order of the launch:

    - `"input"`: an array that is only read.
    - `"updated"`: an output that starts as its input, or as zeros.
    - `"fresh"`: an output whose every cell is written, or a workspace. It starts as anything.
    """

    name: str
    role: str
    buffer: Buffer
    storage: Storage


@dataclasses.dataclass(frozen=True)
class TritonModule:
    """`kernel` has the inputs and outputs of the original, then its tables and logs."""

    text: str
    entry: str
    kernel: KernelIR
    parameters: list[Parameter]
    launched: int
    options: Mapping[str, int]


def _identifier(name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:40]
    return name if name[:1].isalpha() else f"x{name}"


def _largest_tile(kernel: KernelIR) -> int:
    largest = 1
    for op in kernel.ops:
        for x in op.results:
            largest = max(largest, padded_size(x.shape))
            if largest > MAX_ELEMENTS:
                what = f"a tile of shape {x.shape}, which pads to over 2**20 elements,"
                raise Unsupported(what, op.source)
    return largest


def _options(kernel: KernelIR) -> dict[str, int]:
    largest = _largest_tile(kernel)
    warps = min(max(largest // 1024, 4), 16, max(largest // 64, 1))
    options: dict[str, object] = {"num_warps": warps, "num_stages": 2, **dict(kernel.options)}
    checked = {}
    for key, allowed, advice in (
        ("num_warps", (1, 2, 4, 8, 16, 32), "a power of two from 1 to 32"),
        ("num_stages", range(1, 33), "an integer from 1 to 32"),
    ):
        if not isinstance(value := options[key], int | np.integer) or value not in allowed:
            raise ValueError(f"{kernel.name}: `{key}` is {value!r}. Use {advice}.")
        checked[key] = int(value)
    return checked


class _Layout:
    """The pointers of a kernel. The local buffers of each dtype share a workspace."""

    def __init__(self, kernel: KernelIR, flat: KernelIR) -> None:
        self.storage = {buffer: Storage.of(flat, buffer) for buffer in flat.uses}
        self.pointers: dict[Buffer, str] = {}
        self.parameters: list[Parameter] = []
        self.locals: dict[Buffer, int] = {}
        self.sizes: dict[np.dtype, int] = {}
        for buffer, uses in flat.uses.items():
            if buffer not in flat.arguments:
                cell = self.storage[buffer].cell
                self.locals[buffer] = start = self.sizes.get(cell, 0)
                self.sizes[cell] = start + -(-max(buffer.size, 1) // _ALIGNMENT) * _ALIGNMENT
                self._name(buffer)
            elif uses:
                self._add(buffer, _role(kernel, buffer), self.storage[buffer])
        each = sum(cell.itemsize * size for cell, size in self.sizes.items())
        self.launched = max(min(kernel.programs, MAX_LAUNCHED, MAX_WORKSPACE // max(each, 1)), 1)
        self.workspaces = {
            cell: Buffer(f"workspace_{cell.name}", (self.launched, size), cell)
            for cell, size in self.sizes.items()
        }
        for cell, buffer in self.workspaces.items():
            self._add(buffer, "fresh", Storage(cell, cell))
        self.parameters.sort(key=lambda p: ("input", "updated", "fresh").index(p.role))

    def _name(self, buffer: Buffer) -> str:
        name = f"{_identifier(buffer.name)}_ptr"
        if name in self.pointers.values():
            name += str(len(self.pointers))
        self.pointers[buffer] = name
        return name

    def _add(self, buffer: Buffer, role: str, storage: Storage) -> None:
        self.parameters.append(Parameter(self._name(buffer), role, buffer, storage))

    def declarations(self) -> list[str]:
        lines = []
        for buffer, start in self.locals.items():
            workspace = self.workspaces[self.storage[buffer].cell]
            own = f"tl.program_id(0).to(tl.int64) * {workspace.shape[1]} + {start}"
            lines.append(f"{self.pointers[buffer]} = {self.pointers[workspace]} + ({own})")
        return lines


def _role(kernel: KernelIR, buffer: Buffer) -> str:
    if buffer not in kernel.outputs:
        return "input"
    fresh = buffer not in kernel.inputs and ownership.is_overwritten(kernel, buffer)
    return "fresh" if fresh else "updated"


def _program(writer: MemoryWriter, dtype: np.dtype) -> None:
    """Unfold the number `program` into the ids, the last of which runs fastest."""
    kernel, inner = writer.kernel, writer.kernel.programs
    for axis, (id_, n) in enumerate(zip(kernel.body.params, kernel.grid, strict=True)):
        inner //= max(n, 1)
        text = f"program // {tiles.literal(inner, dtype)}" if inner > 1 else "program"
        if axis:
            text += f" % {n}"
        if writer.uses[id_]:
            writer.texts[id_] = f"id{axis}"
            writer.line(f"id{axis} = {text if dtype == I32 else f'({text}).to(tl.int32)'}")
    writer.block(kernel.body)


def _body(kernel: KernelIR, layout: _Layout, warps: int) -> str:
    folded = layout.launched < kernel.programs
    writer = MemoryWriter(kernel, place_barriers(kernel.body, folded))
    writer.pointers, writer.storage, writer.threads = layout.pointers, layout.storage, 64 * warps
    for line in layout.declarations():
        writer.line(line)
    if folded:
        dtype = I64 if kernel.programs + layout.launched >= 2**31 else I32
        steps = f"tl.program_id(0), {tiles.literal(kernel.programs, dtype)}, {layout.launched}"
        with writer.suite(f"for visit in tl.range({steps}, num_stages=1)"):
            writer.line(f"program = tl.cast(visit, {tiles.type_name(dtype)})")
            _program(writer, dtype)
    else:
        writer.line("program = tl.program_id(0)")
        _program(writer, I32)
    return "\n".join(writer.lines)


def write(kernel: KernelIR) -> TritonModule:
    kernel = pipeline.TRITON(kernel)
    flat = pipeline.TRITON_ADDRESSES(kernel)
    verify(flat)
    if any(len(loops_among(parents)) > _MOST_LOOPS for _, parents in flat.sites):
        raise Unsupported(f"loops that are nested more than {_MOST_LOOPS} deep")
    layout = _Layout(kernel, flat)
    options, entry = _options(flat), f"{_identifier(kernel.name)}_kernel"
    body = _body(flat, layout, options["num_warps"])

    imports = "import triton\nimport triton.language as tl"
    if "libdevice." in body:
        imports += "\nfrom triton.language.extra import libdevice"
    settings = ", ".join(f"{key}={value}" for key, value in options.items())
    head = [f"# The grid {kernel.grid} is launched as ({layout.launched},), with {settings}."]
    head += ["@triton.jit", f"def {entry}("]
    head += [
        f"    {name},  # {storage.cell}{list(buffer.shape)}, {role}"
        for name, role, buffer, storage in layout.parameters
    ]
    text = "\n\n\n".join([imports, *library.definitions(body), "\n".join([*head, "):", body])])
    return TritonModule(text + "\n", entry, kernel, layout.parameters, layout.launched, options)
