"""The words of a harsh kernel, in jaxext and JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxext as jx


class Words:
    int32, maximum, minimum, where = (
        np.int32,
        *map(staticmethod, (jnp.maximum, jnp.minimum, jnp.where)),
    )

    def __init__(self, case):
        self.dtype = jnp.dtype(case.real)

    program_id = staticmethod(lambda: jx.program_id(0))
    lanes = staticmethod(lambda n: jnp.arange(n, dtype=np.int32))
    index = staticmethod(lambda x: x.astype(np.int32))
    divide = staticmethod(lambda a, b: a / b)
    load = staticmethod(lambda ref, index, mask: jx.load(ref, index, mask=mask))
    store = staticmethod(lambda ref, index, x, mask: jx.store(ref, index, x, mask=mask))
    add = staticmethod(lambda ref, index, x, mask: jx.atomic_add(ref, index, x, mask=mask))
    max = staticmethod(lambda ref, index, x, mask: jx.atomic_max(ref, index, x, mask=mask))
    take = staticmethod(lambda x, index: x[index])
    shift = staticmethod(lambda x, n: jnp.pad(x, (n, 0))[: len(x)])
    interleave = staticmethod(lambda a, b: jnp.stack([a, b], 1).ravel()[: len(a)])
    put = staticmethod(lambda x, index, y: x.at[index].add(y, mode="drop"))

    def real(self, x):
        return x.astype(self.dtype)

    def through(self, x, dtype):
        return x.astype(dtype).astype(self.dtype)

    def window(self, a, b, start):
        return lax.dynamic_slice(jnp.concatenate([a, b]), [start & 63], a.shape)

    def shared_and(self, alive, a, b):
        for _ in range(30):
            alive = (alive & a) & (alive & b)
        return alive

    def long_and(self, alive, a, b):
        for _ in range(550):
            alive = lax.bitwise_and(lax.bitwise_and(alive, a), b)
        return alive

    def largest(self, values):
        cell = jax.new_ref(jnp.full((), -np.inf, self.dtype))
        for x in values:
            jx.atomic_max(cell, ..., x)
        return cell[...]

    def long_sum(self, w, x, count):
        weight, n = w[...], max(x.shape[0], 1)
        term = lambda i: (weight * (jx.load(x, i % n, mask=x.shape[0] > 0) >= 0)).astype(np.float32)
        total = lax.fori_loop(0, count, lambda i, total: total + term(i), np.float32(0))
        return (total / 256).astype(self.dtype)


def kernel(case, backend):
    typed = lambda *shape: jax.ShapeDtypeStruct(shape, case.real)
    row = lambda n: jx.BlockSpec((None, n), lambda p: (p, 0))
    return jx.kernel(
        case.body(Words(case)),
        out_shape=[
            typed(case.programs, case.cells),
            typed(case.cells),
            typed(case.cells),
            typed(case.programs, case.lanes),
        ],
        grid=case.programs,
        out_specs=[row(case.cells), None, None, row(case.lanes)],
        scratch_shapes=typed(case.cells),
        backend=backend,
    )
