"""The primitives. All but the two about the grid work on any `jax.new_ref`."""

from jaxext.primitives.atomic import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_rmw,
    atomic_xchg,
    atomic_xor,
)
from jaxext.primitives.debug import debug_print
from jaxext.primitives.functional import AtomicOpType
from jaxext.primitives.grid import num_programs, program_id, when
from jaxext.primitives.hints import max_contiguous, multiple_of
from jaxext.primitives.indexing import cdiv, ds
from jaxext.primitives.matmul import dot
from jaxext.primitives.memory import load, store, swap
