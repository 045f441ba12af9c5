"""A missing or ill-typed rule gives an error that names the primitive and the rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.mlir.dialects import stablehlo

from jaxext import extend
from jaxext.extend import Primitive

X = np.float32([1, 2, 3])
RUN = {
    "trace": lambda p: jax.eval_shape(p.bind, X),
    "call": lambda p: p.bind(X),
    "vmap": lambda p: jax.vmap(p.bind)(np.stack([X, X])),
    "jvp": lambda p: jax.jvp(p.bind, (X,), (X,)),
    "grad": lambda p: jax.grad(lambda x: p.bind(x).sum())(X),
    "remat": lambda p: jax.grad(jax.checkpoint(lambda x: p.bind(x).sum()))(X),
    "ref": lambda p: p.bind(jax.new_ref(X)),
}


@pytest.mark.parametrize(
    "run, message",
    [
        ("trace", "abstract evaluation rule. Pass an implementation"),
        ("call", "cpu lowering rule.*def_lowering"),
        ("vmap", "batching rule.*def_batching"),
        ("jvp", "JVP rule.*defjvp_zero"),
        ("grad", "transpose rule.*def_transpose"),
    ],
)
def test_missing_rules(run, message):
    primitive = Primitive("mine", jnp.negative if run == "grad" else None)
    if run == "call":
        primitive.def_abstract_eval(lambda x: x)
    if run == "grad":
        primitive.defjvp(lambda dx, x: primitive.bind(dx))
    with pytest.raises(NotImplementedError, match=f"`mine` has no {message}"):
        RUN[run](primitive)


def linear(transpose):
    return lambda p: (p.deflinear(lambda ct, x: [ct]), p.def_accumulating_transpose(transpose))


def discharge(rule, **use):
    return lambda p: p.def_discharge(rule, **use)


ILL_TYPED = [
    (lambda p: p.def_abstract_eval(lambda x: x.shape), "trace", "abstract evaluation", "a tuple"),
    (lambda p: p.def_effectful_abstract_eval(lambda x: x), "trace", "abstract.*", "the effects"),
    (lambda p: p.def_lowering(lambda ctx, x: x), "call", "lowering", "a list of MLIR values"),
    (lambda p: p.def_lowering(lambda ctx, x: [x, x]), "call", "lowering", "of 1.*of 2"),
    (lambda p: p.def_lowering(lambda ctx, x: [X]), "call", "lowering", "a ndarray for output 0"),
    (
        lambda p: p.def_lowering(lambda ctx, x: [stablehlo.is_finite(x)]),
        "call", "lowering", "tensor<3xi1> for output 0, which is tensor<3xf32>",
    ),
    (lambda p: p.def_batching(lambda n, xs, dims: xs[0]), "vmap", "batching", "its batch dim"),
    (lambda p: p.def_batching(lambda n, xs, dims: (xs[0], 1)), "vmap", "batching", r"\[3,2\]"),
    (lambda p: p.def_batching(lambda n, xs, dims: (xs[0], 2)), "vmap", "batching", "from 0 to 1"),
    (lambda p: p.def_batching(lambda n, xs, _: (xs[0], None)), "vmap", "batching", "no batch"),
    (lambda p: p.def_jvp(None), "jvp", "JVP", "must be a function"),
    (lambda p: p.def_jvp(lambda xs, dots: dots[0]), "jvp", "JVP", "the output and its tangent"),
    (lambda p: p.def_jvp(lambda xs, dots: (xs[0][0], dots[0])), "jvp", "JVP", r"\[\] for output"),
    (lambda p: p.def_jvp(lambda xs, dots: (xs[0], "0")), "jvp", "JVP", "a str for the tangent"),
    (lambda p: p.defjvp(None, None), "jvp", "JVP", "2 terms for 1 arguments"),
    (lambda p: p.defjvp(lambda dx, x: dx.sum()), "jvp", r"JVP \(argument 0\)", r"float32\[\] "),
    (lambda p: p.defjvp2(lambda dx, *_: dx.astype("float16")), "jvp", "JVP.*", "float16"),
    (lambda p: p.def_linearize(lambda x: x, print), "grad", r".*\(forward\)", "and residuals"),
    (
        lambda p: p.def_linearize(lambda x: (x, None), lambda _, dx: dx[1:]),
        "grad", r"linearization \(linear\)", r"float32\[2\] for the tangent",
    ),
    (lambda p: p.deflinear(lambda ct, x: ct), "grad", "transpose", "None for each argument"),
    (lambda p: p.deflinear(lambda ct, x: [ct[1:]]), "grad", "transpose", "cotangent of argument 0"),
    (linear(lambda ct, x: [ct]), "grad", "transpose", "None or a dict of logs.*x.accum"),
    (linear(lambda ct, x: x.accum(ct[1:])), "grad", "transpose", "wrong type"),
    (linear(lambda ct, x: x.accum(ct.astype("float16"))), "grad", "transpose", "float16"),
    (
        lambda p: (p.defjvp(lambda dx, x: dx), p.def_partial_eval(lambda *args: None)),
        "remat", "partial evaluation", "a tuple of 5",
    ),
    (
        lambda p: (p.defjvp(lambda dx, x: dx), p.def_dce(lambda used, live, eqn: ([], eqn))),
        "remat", "dead-code", "a bool for each input",
    ),
    (lambda p: None, "ref", "implementation", "cannot take a ref.*def_discharge"),
    (discharge(lambda x: ([x], x)), "ref", "discharge", "needs the positions"),
    (discharge(lambda x: x, reads=[0]), "ref", "discharge", "the new values and the output"),
    (discharge(lambda x: ([x], x), reads=[0]), "ref", "discharge", "not among `writes`"),
    (discharge(lambda x: ([x[1:]], x), writes=[0]), "ref", "discharge", "new value of argument 0"),
]  # fmt: skip


@pytest.mark.parametrize("define, run, rule, message", ILL_TYPED, ids=[row[3] for row in ILL_TYPED])
def test_ill_typed_rules(define, run, rule, message):
    primitive = Primitive("mine", jnp.negative)
    with pytest.raises(TypeError, match=f"The {rule} rule of `mine` .*{message}"):
        define(primitive)
        RUN[run](primitive)


def test_an_error_inside_a_rule_says_where():
    primitive = Primitive("mine", jnp.negative)
    primitive.defjvp(lambda dx: dx)
    with pytest.raises(TypeError, match=r"Raised in the JVP \(argument 0\) rule of `mine`"):
        RUN["jvp"](primitive)


def test_an_undeclared_ref():
    primitive = Primitive("mine")
    primitive.def_abstract_eval(lambda ref: ref.inner_aval)
    with pytest.raises(TypeError, match=r"`mine` got refs as its arguments \[0\].*def_discharge"):
        RUN["ref"](primitive)


def test_an_implementation_with_the_wrong_number_of_results():
    with pytest.raises(TypeError, match="`mine` returned a tuple of 2 for output 0"):
        Primitive("mine", lambda x: (x, x)).bind(X)
    with pytest.raises(TypeError, match="`mine` must return the outputs as a tuple"):
        Primitive("mine", jnp.sin, multiple_results=True).bind(X)


def test_an_implementation_that_closes_over_a_tracer():
    with pytest.raises(TypeError, match="`mine` closes over a traced value"):
        jax.jit(lambda y: Primitive("mine", lambda x: x * y).bind(X))(X)


def test_a_product_of_two_linear_arguments():
    primitive = Primitive("mine", jnp.multiply)
    primitive.defbilinear(lambda ct, x, y: ct * y, lambda ct, x, y: ct * x)
    with pytest.raises(TypeError, match="`mine` cannot transpose both arguments"):
        jax.linear_transpose(primitive.bind, X, X)(X)


def test_bad_arguments():
    with pytest.raises(TypeError, match="`name` must be a string"):
        Primitive(jnp.sin)
    with pytest.raises(TypeError, match=r"`pullback` is a function. Pass `jax.vjp"):
        extend.with_logs(lambda ct: ct)
