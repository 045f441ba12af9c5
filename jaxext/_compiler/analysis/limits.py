"""How large a body may be. Past these limits a kernel is refused before anything is compiled."""

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Block, KernelIR, Value
from jaxext._compiler.ir.source import source_line

MAX_TILE = 2**26
MAX_OPERATIONS = 20_000
MAX_LOCAL_BYTES = 2**31
MAX_LIVE_BYTES = 2**33

_SPLIT = "Split the work with a `grid` and smaller blocks."


def peak_bytes(block: Block) -> int:
    """The most bytes of values that a block needs at once, if none is recomputed."""
    live: set[Value] = set()
    now = peak = 0
    for op in reversed(block.ops):
        now -= sum(x.nbytes for x in op.results if x in live)
        for x in nodes.values_read_by(op):
            x, _ = x.as_view()
            if x not in live and x.op is not None:  # A parameter lies outside the block.
                live.add(x)
                now += x.nbytes
        peak = max(peak, now + max(map(peak_bytes, op.blocks), default=0))
    return peak


def check_limits(kernel: KernelIR) -> None:
    count = local = cells = 0
    for op in kernel.ops:
        count += type(op) not in (nodes.ConstOp, nodes.ViewOp)
        local += op.buffer.nbytes if isinstance(op, nodes.LocalOp) else 0
        for x in op.results:
            cells += x.size
            if x.size > MAX_TILE:
                raise ValueError(
                    f"{kernel.name}: a value at {source_line(op.source)} has the shape {x.shape}, "
                    f"but a tile may hold at most {MAX_TILE:,} elements. {_SPLIT}"
                )
    if count > MAX_OPERATIONS and kernel.settled is None:  # Its derivatives may be longer.
        raise ValueError(
            f"{kernel.name}: the body has {count:,} operations, but may have at most "
            f"{MAX_OPERATIONS:,}. Turn its Python loops into `jax.lax.fori_loop`, or into the grid."
        )
    if local > MAX_LOCAL_BYTES:
        raise ValueError(
            f"{kernel.name}: each program needs {local:,} bytes of scratch and saved values, but "
            f"may have at most {MAX_LOCAL_BYTES:,}. {_SPLIT}"
        )
    # No cell has more than 16 bytes, so most kernels need no closer look.
    if 16 * cells > MAX_LIVE_BYTES and (live := peak_bytes(kernel.body)) > MAX_LIVE_BYTES:
        raise ValueError(
            f"{kernel.name}: each program holds {live:,} bytes of values at once, but may hold at "
            f"most {MAX_LIVE_BYTES:,}. {_SPLIT}"
        )
