"""Look up cells of a small table by permuting registers, which is faster than a gather."""

from collections.abc import Sequence

from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, index
from jaxext._compiler.machine import Machine

#: The permutes for each vector of results, beyond which a gather is as fast.
_MOST_PERMUTES = 4


def register_cells(target: Machine, itemsize: int) -> int:
    """Cells of less than 32 bits are widened to that."""
    return target.register_bytes // max(itemsize, 4)


def largest_table(target: Machine, itemsize: int) -> int:
    """The cells that `look_up` can choose among. A permute of AVX-512 takes two registers."""
    if target.has("avx512f"):
        return 2 * _MOST_PERMUTES * register_cells(target, itemsize)
    is_possible = target.has("avx2") and itemsize <= 4
    return _MOST_PERMUTES * register_cells(target, itemsize) * is_possible


def _choose(f: Function, table: Sequence[Reg], at: Reg) -> Reg:
    """Each permute reads the low bits of `at`, and the higher ones select among their results."""
    if not f.target.has("avx512f"):
        if len(table) == 1:
            return f.call("llvm.x86.avx2.permd", at, table[0], at)
    elif len(table) <= 2:
        name = f"llvm.x86.avx512.vpermi2var.{'d' if at.scalar == 'i32' else 'q'}.512"
        return f.call(name, at, table[0], at, table[-1])
    half = 2 ** ((len(table) - 1).bit_length() - 1)
    bit = f.binary("and", at, index(half * at.width, at.scalar))
    is_low = f.compare("icmp eq", bit, index(0, at.scalar))
    return f.select(is_low, _choose(f, table[:half], at), _choose(f, table[half:], at))


def look_up(f: Function, table: Sequence[Reg], offsets: Reg) -> Reg:
    """The cells at some offsets. All parts of the table but the last have `register_cells`.

    An offset that is out of range gives any value.
    """
    scalar = table[0].scalar
    bits = {"float": "i32", "double": "i64"}.get(scalar, scalar)
    wide = "i64" if bits == "i64" else "i32"
    count = register_cells(f.target, int(wide[1:]) // 8)

    def register(x: Reg, first: int = 0) -> Reg:
        last = max(x.width, 1) - 1
        return f.pick([x], [min(first + k, last) for k in range(count)])

    parts = [register(f.cast("zext", f.cast("bitcast", x, bits), wide)) for x in table]
    offsets = f.resize(offsets, wide)
    found = [_choose(f, parts, register(offsets, k)) for k in range(0, offsets.width, count)]
    return f.cast("bitcast", f.cast("trunc", f.pick(found, range(offsets.width)), bits), scalar)
