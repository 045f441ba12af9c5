"""Printing, dead-code elimination and lowering."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from jaxext._compat import AbstractRef, mlir, open_jaxpr, pe
from jaxext.extend import Primitive, lower_fun
from jaxext.primitives.grid import tracing_grid

X = np.arange(12, dtype=np.float32).reshape(4, 3)


def trace(body):
    args = jax.new_ref(X), np.int32(1), np.ones(3, bool), np.ones(3, np.float32)
    with tracing_grid((2,)):
        return jax.make_jaxpr(body)(*args)


@pytest.mark.parametrize(
    "body, text",
    [
        (lambda r, i, m, v: jx.load(r, np.s_[1:4:2]), "= masked_load a[1:5:2,0:3]"),
        (lambda r, i, m, v: jx.load(r, i, mask=m, other=v), "masked_load a[b,0:3] mask=c other=d"),
        (lambda r, i, m, v: jx.load(r, (jx.ds(i, 2), 0), volatile=True), "[b:b+2,0] volatile=True"),
        (lambda r, i, m, v: jx.swap(r.at[1:], 2, v, mask=m), "= masked_swap a[3,0:3] d mask=c"),
        (lambda r, i, m, v: jx.atomic_max(r, i, v), "e:f32[3] = atomic_rmw[max] a[b,0:3] d"),
        (lambda r, i, m, v: jx.atomic_cas(r.at[i, 0], 1, 2), "= atomic_cas a[b,0] 1.0 2.0"),
        (lambda r, i, m, v: jx.program_id(0), "program_id[axis=0]"),
        (lambda r, i, m, v: jx.num_programs(0), "num_programs[axis=0]"),
        (lambda r, i, m, v: jx.multiple_of(i, 4), "multiple_of[values=(4,)] b"),
        (lambda r, i, m, v: jx.debug_print("i", i), "debug_print[fmt=i] b"),
    ],
)
def test_printing(body, text):
    assert text in str(trace(body))


def test_dead_code_keeps_writes_and_drops_reads():
    def body(ref, i, mask, values):
        jx.load(ref, i)
        jx.store(ref, i, values)
        jx.atomic_add(ref, i, values)

    left, _ = pe.dce_jaxpr(open_jaxpr(trace(body))[0], [])
    assert [eqn.primitive.name for eqn in left.eqns] == ["masked_swap", "atomic_rmw"]


def test_an_unused_old_value_costs_no_sort():
    add = lambda ref, i: (jx.atomic_add(ref, i, 1.0), None)[1]
    compiled = jax.jit(add).lower(jax.new_ref(X), jnp.array([0, 0, 2])).compile()
    assert " sort(" not in compiled.as_text()


def lowered_as_ref(body):
    """Lower `body` with an MLIR value in the place of its ref."""
    primitive = Primitive("as_ref")
    primitive.def_abstract_eval(lambda x: x)
    rule = lambda ctx, x: lower_fun(body)(ctx.replace(avals_in=[AbstractRef(*ctx.avals_in)]), x)
    mlir.register_lowering(primitive, rule)
    return primitive.bind(X)


def test_a_load_lowers_without_discharge():
    np.testing.assert_array_equal(lowered_as_ref(lambda ref: jx.load(ref, np.s_[::-1])), X[::-1])


def test_a_write_does_not():
    with pytest.raises(NotImplementedError, match="`masked_swap` writes to a ref that is an MLIR"):
        lowered_as_ref(lambda ref: jx.swap(ref, ..., 0))


def test_jaxprs_pass_the_type_checker():
    def total(x):
        ref = jax.new_ref(jnp.zeros(2))
        jx.atomic_max(ref, jnp.array([0, 1, 1]), x[0])
        jax.lax.fori_loop(0, 2, lambda i, _: jx.store(ref, i, jx.load(ref, i) * x[1, i]), None)
        return ref[...].sum()

    with jax.enable_checks(True):
        gradient = jax.jit(jax.grad(jax.checkpoint(total)))(X + 1)
    np.testing.assert_array_equal(gradient[:2], [[4, 0, 5], [1, 3, 0]])
