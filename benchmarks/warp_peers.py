"""The scatters and gathers in Warp, with its derived gradients. On a CPU it has one thread."""

from collections.abc import Callable

import numpy as np
import warp as wp

wp.config.quiet = True
Ints, Floats, Matrix = wp.array(dtype=int), wp.array(dtype=float), wp.array2d(dtype=float)


@wp.kernel
def histogram(x: Ints, out: Ints):
    wp.atomic_add(out, x[wp.tid()], 1)


@wp.kernel
def message_passing(x: Matrix, w: Floats, src: Ints, dst: Ints, out: Matrix):
    edge = wp.tid()
    source, target, weight = src[edge], dst[edge], w[edge]
    for k in range(x.shape[1]):
        wp.atomic_add(out, target, k, weight * x[source, k])


@wp.kernel
def splat(points: Matrix, values: Floats, out: Matrix):
    k = wp.tid()
    i, j = int(points[k, 0]), int(points[k, 1])
    u, v = points[k, 0] - float(i), points[k, 1] - float(j)
    wp.atomic_add(out, i, j, (1.0 - u) * (1.0 - v) * values[k])
    wp.atomic_add(out, i, j + 1, (1.0 - u) * v * values[k])
    wp.atomic_add(out, i + 1, j, u * (1.0 - v) * values[k])
    wp.atomic_add(out, i + 1, j + 1, u * v * values[k])


@wp.kernel
def csr_matvec(data: Floats, x: Floats, indices: Ints, indptr: Ints, row_of: Ints, out: Floats):
    k = wp.tid()
    wp.atomic_add(out, row_of[k], data[k] * x[indices[k]])


#: Each kernel, and the argument along which it is launched.
_KERNELS = {
    "histogram": (histogram, 0),
    "message_passing": (message_passing, 1),
    "splat": (splat, 0),
    "csr_matvec": (csr_matvec, 0),
}


def peers(
    name: str, arrays: list[np.ndarray], floats: int, like: np.ndarray, both: bool
) -> dict[str, Callable[[], list[np.ndarray]]]:
    if name not in _KERNELS:
        return {}
    kernel, along = _KERNELS[name]
    wrap = lambda x: wp.array(x, dtype=wp.dtype_from_numpy(x.dtype), device="cpu")
    args, cotangent = list(map(wrap, arrays)), wrap(like)

    def run() -> list[np.ndarray]:
        out = wp.zeros_like(cotangent)
        launch = dict(kernel=kernel, dim=len(arrays[along]), inputs=[*args, out], device="cpu")
        wp.launch(**launch)
        gradients = [wp.zeros_like(x) for x in args[:floats]] if both else []
        if both:
            rest = [None] * (len(args) - floats)
            wp.launch(**launch, adj_inputs=[*gradients, *rest, cotangent], adjoint=True)
        return [x.numpy() for x in (out, *gradients)]

    return {"Warp": run}
