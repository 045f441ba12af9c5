"""How large a body may be. Past these limits a kernel is refused before anything is compiled."""

from jaxext._compiler.ir.nodes import Kernel
from jaxext._compiler.ir.source import source_line

MAX_TILE = 2**26
MAX_OPERATIONS = 20_000
MAX_LOCAL_BYTES = 2**31


def check_limits(kernel: Kernel) -> None:
    count = local = 0
    for op, _ in kernel.body.walk():
        count += op.kind not in ("const", "view")
        local += op.attrs["buffer"].nbytes if op.kind == "alloc" else 0
        for x in (*op.args, *op.results):
            if x.size > MAX_TILE:
                raise ValueError(
                    f"{kernel.name}: a value at {source_line(op.source)} has the shape {x.shape}, "
                    f"but a tile may hold at most {MAX_TILE:,} elements. "
                    "Split the work with a `grid` and smaller blocks."
                )
    if count > MAX_OPERATIONS and kernel.settled is None:  # Its derivatives may be longer.
        raise ValueError(
            f"{kernel.name}: the body has {count:,} operations, but may have at most "
            f"{MAX_OPERATIONS:,}. Turn its Python loops into `jax.lax.fori_loop`, or into the grid."
        )
    if local > MAX_LOCAL_BYTES:
        raise ValueError(
            f"{kernel.name}: each program needs {local:,} bytes of scratch and saved values, but "
            f"may have at most {MAX_LOCAL_BYTES:,}. "
            "Split the work with a `grid` and smaller blocks."
        )
