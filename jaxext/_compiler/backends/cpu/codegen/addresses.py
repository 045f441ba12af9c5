"""The addresses of a kernel's buffers, and the lists in which functions get many addresses.

LLVM is slow with thousands of pointers in one function. Most lie at a known offset in the arena or
in a buffer of the call, so a constant table can describe them, and one loop work them out.
"""

from collections.abc import Mapping, Sequence

from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, index
from jaxext._compiler.backends.cpu.codegen.cells import Tile
from jaxext._compiler.ir.nodes import Buffer
from jaxext._compiler.ir.types import row_major

#: The thread's arena, and the table with the address of each buffer of the call.
ARENA, TABLE = Reg("%arena", "ptr"), Reg("%table", "ptr")
#: The slot that stands for the arena in `Function.origins`. Lower ones stand for its tiles.
IN_ARENA = -1


def shifted(f: Function, base: Reg, nbytes: Reg) -> Reg:
    return f.emit(f"getelementptr i8, {base}, {nbytes}", "ptr")


def entry(f: Function, table: Reg, k: Reg, scalar: str = "ptr") -> Reg:
    """An item of a list whose items have eight bytes."""
    return f.emit(f"load {scalar}, {shifted(f, table, f.scale(k, 8))}", scalar)


def address(f: Function, slot: int) -> Reg:
    """That of a buffer of the call."""
    pointer = entry(f, TABLE, index(slot))
    f.origins[pointer] = slot, 0
    return pointer


class Arguments(dict[Buffer, Tile]):
    """The memory of each buffer. An address that is not known is read from the call's table."""

    def __init__(self, f: Function, slots: Mapping[Buffer, int], known: dict[Buffer, Reg]) -> None:
        super().__init__({x: Tile(base, x.dtype, row_major(x.shape)) for x, base in known.items()})
        self.f, self.slots = f, slots

    def __missing__(self, x: Buffer) -> Tile:
        return Tile(address(self.f, self.slots[x]), x.dtype, row_major(x.shape))


def write_list(
    f: Function, target: Reg, where: Reg, pointers: Sequence[Reg]
) -> list[tuple[int, int]]:
    """Store some addresses one after another. It returns their origins, which `where` must hold."""
    if "locate" not in f.module.functions:
        params = ["ptr %list", "ptr %where", "i64 %n", str(ARENA), str(TABLE)]
        g = f.module.define("locate", params, "noinline")

        def locate(k: Reg) -> None:
            row = shifted(g, Reg("%where", "ptr"), g.scale(k, 16))
            slot, offset = (entry(g, row, index(column), "i64") for column in range(2))
            base = g.variable(ARENA)
            g.branch(g.compare("icmp sge", slot, index(0)), lambda: base.set(entry(g, TABLE, slot)))
            cell = shifted(g, Reg("%list", "ptr"), g.scale(k, 8))
            g.do(f"store {shifted(g, base.get(), offset)}, {cell}")

        g.between(index(0), Reg("%n", "i64"), locate)
    origins = [f.origins.get(x, (IN_ARENA, 0)) for x in pointers]
    table = TABLE if max(origins)[0] > IN_ARENA else ARENA  # A function has no table.
    f.call("locate", None, target, where, index(len(origins)), ARENA, table)
    for k, pointer in enumerate(pointers):
        if pointer not in f.origins:
            f.do(f"store {pointer}, {shifted(f, target, index(8 * k))}")
    return origins
