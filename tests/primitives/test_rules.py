"""`check_rules` on each primitive."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from jaxext.testing import check_rules

X = np.array([0.5, -1.0, 2.0], np.float32)
VALUES = np.array([1.5, 0.2, 3.0], np.float32)
BINS = np.array([0, 2, 0])


OPERATIONS = {
    "load": lambda ref, v: jx.load(ref, BINS, mask=v > 1, other=v),
    "swap": lambda ref, v: jx.swap(ref, BINS, v),
    "atomic_add": lambda ref, v: jx.atomic_add(ref, BINS, v),
    "atomic_min": lambda ref, v: jx.atomic_min(ref, np.s_[::-1], v),
    "atomic_cas": lambda ref, v: jx.atomic_cas(ref.at[1], jx.load(ref, 1), v[0]),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.slow
def test_ref_primitives(name):
    function = jax.jit(lambda ref, values: jnp.sin(OPERATIONS[name](ref, values)))
    assert check_rules(function, (jax.new_ref(X), VALUES)) is None


def test_hints_and_dot():
    hinted = lambda x: jx.dot(jx.multiple_of(x[None], 2), jx.max_contiguous(x[:, None], 1))
    assert check_rules(hinted, (X,), reference=lambda x: (x @ x)[None, None]) is None
