import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext.primitives as jx
from jaxext.extend import Primitive, lower_fun
from jaxext.testing import check_rules

X = np.array([[0.3, -1.2, 2.0], [0.7, 1.5, -0.4]], np.float32)
ONE_CELL = np.arange(6).reshape(2, 3) == 5
RULES = ["reference", "jit", "jvp", "transpose", "linearize", "second order", "checkpoint", "vmap"]


def failures(fn, args=(X,), **options):
    """The lines of the report for each rule that fails."""
    with pytest.raises(AssertionError) as caught:
        check_rules(fn, args, **options)
    head, *lines = str(caught.value).splitlines()
    rules = head.split(": ")[1].split(", ")
    return {rule: "\n".join(x for x in lines if x.startswith(f"  {rule}:")) for rule in rules}


def spoil(x):
    """An error of 2% in one element."""
    return jnp.where(ONE_CELL, 1.02 * x, x)


def sine():
    primitive = Primitive("sine", jnp.sin)
    primitive.defjvp(lambda dx, x: jnp.cos(x) * dx)
    return primitive


def bad_reference():
    return sine(), dict(reference=lambda x: spoil(jnp.asarray(np.sin(x))))


def bad_jit():
    primitive = sine()
    primitive.def_impl(lambda x: spoil(jnp.sin(x)))
    return primitive, dict(skip=RULES[2:7])


def bad_jvp():
    primitive = sine()
    primitive.defjvp(lambda dx, x: spoil(jnp.cos(x) * dx))
    return primitive, {}


def bad_transpose():
    primitive = Primitive("double", lambda x: 2 * x)
    primitive.deflinear(lambda ct, x: [spoil(2 * ct)])
    return primitive, {}


def bad_linearize():
    primitive = sine()
    primitive.def_linearize(lambda x: (jnp.sin(x), jnp.cos(x)), lambda cos, dx: spoil(cos * dx))
    return primitive, dict(skip=["transpose", "checkpoint"])


def bad_second_order():
    cosine = Primitive("cosine", jnp.cos)
    cosine.defjvp(lambda dx, x: spoil(-jnp.sin(x) * dx))
    primitive = sine()
    primitive.defjvp(lambda dx, x: cosine.bind(x) * dx)
    return primitive, {}


def bad_checkpoint():
    primitive = Primitive("exp", jnp.exp)
    primitive.defjvp2(lambda dx, out, x: out * dx)
    other = Primitive("other", lambda x: spoil(jnp.exp(x)))
    primitive.def_partial_eval(
        lambda _, __, ___, e: (e, e.replace(primitive=other), [False], [True], [])
    )
    return primitive, {}


def bad_vmap():
    primitive = sine()

    @primitive.def_batching
    def _(size, args, dims):
        out = jnp.sin(jnp.moveaxis(args[0], dims[0], 0))
        return spoil(out) if dims[0] == 2 else out, 0

    return primitive, {}


@pytest.mark.sampled
@pytest.mark.parametrize("rule", RULES)
def test_a_planted_fault_is_found_and_placed(rule):
    primitive, options = globals()["bad_" + rule.replace(" ", "_")]()
    report = failures(primitive, **options)
    assert list(report) == [rule]
    assert re.search(r"at \[(\d, )?1, 2\], but .* gives", report[rule])
    assert rule != "vmap" or "axis 2 of args[0]" in report[rule]


def test_every_check_runs_after_a_failure():
    primitive = Primitive("bare")
    primitive.def_abstract_eval(lambda x: x)
    primitive.def_lowering(lower_fun(jnp.sin))
    report = failures(primitive, reference=jnp.cos)
    assert list(report) == [rule for rule in RULES if rule != "jit"]
    assert "`bare` has no JVP rule" in report["jvp"]
    assert "`bare` has no batching rule" in report["vmap"]


def test_the_report_names_the_argument():
    scale = Primitive("scale", lambda x, y: x * y)
    scale.defjvp(lambda dx, x, y: dx * y, None)
    report = failures(lambda p: {"z": scale.bind(p["x"], p["y"])}, [dict(x=X, y=X)], skip=RULES[3:])
    assert "the tangent of output['z'] along args[0]['y'] is 0 at" in report["jvp"]
    assert "along args[0]['x'] is" not in report["jvp"]


def test_a_nan_gradient_is_a_fault():
    leaky = lambda x: jnp.where(x > 0, jnp.sqrt(x), 0)
    assert "is nan at" in failures(leaky, skip=RULES[4:])["transpose"]


def test_a_reference_of_another_type():
    report = failures(jnp.sin, reference=lambda x: np.ones(6, bool), skip=RULES[1:])
    assert "is float32[2, 3], but the reference gives bool[6]" in report["reference"]


def test_tolerances_can_be_set():
    options = dict(reference=lambda x: spoil(jnp.sin(x)), skip=RULES[1:])
    assert list(failures(jnp.sin, **options)) == ["reference"]
    check_rules(jnp.sin, (X,), rtol=0.03, **options)
    check_rules(jnp.sin, (X,), atol=0.03, **options)


SOUND = {
    "kinks and steps": (lambda x: jnp.abs(x - 0.29) + jnp.floor(x + 0.01) + x.max(), [X]),
    "cancellation": (lambda x: jax.nn.softmax(x).sum(), [X]),
    "wide range": (jnp.log, [np.float32([1e-3, 1, 1e4])]),
    "narrow bump": (lambda x: jnp.exp(-((x - 50) ** 2)), [np.float32([49.5, 51])]),
    "fast wave": (jnp.sin, [np.float32([300, 301])]),
    "complex": (lambda z: (z * z.conj(), jnp.abs(z)), [X[0] + 1j * X[1]]),
    "half": (jnp.tanh, [X[0].astype(jnp.bfloat16)]),
    "integers": (lambda i, n: i // n, [np.arange(3), 2]),
    "keys": (lambda key, x: (key, x * x), [lambda: jax.random.key(0), 2.0]),
}


@pytest.mark.sampled
@pytest.mark.parametrize("fn, args", SOUND.values(), ids=SOUND)
def test_sound_functions_pass(fn, args):
    assert check_rules(fn, [x() if callable(x) else x for x in args]) is None


def test_thousands_of_elements_raise_no_false_alarm():
    rng = np.random.default_rng(0)
    args = [rng.normal(size=shape).astype(np.float32) for shape in [(64, 48), (48, 32)]]
    layer = lambda a, b: jax.nn.log_softmax(jax.nn.gelu(a @ b))
    assert check_rules(layer, args, skip=["linearize", "checkpoint", "vmap"]) is None


def test_float64_finds_a_small_fault():
    primitive = sine()
    primitive.defjvp(lambda dx, x: (1 + 1e-6) * jnp.cos(x) * dx)
    with jax.enable_x64():
        assert list(failures(primitive, [X.astype(float)], skip=RULES[3:])) == ["jvp"]


def test_a_ref_counts_as_an_output_and_is_left_alone():
    ref = jax.new_ref(X)
    wrong = lambda ref: jx.store(ref, 0, 2.0)
    report = failures(lambda ref: jx.store(ref, 0, 1.0), [ref], reference=wrong, skip=RULES[1:])
    assert "the last value of args[0] is 1 at [0, 0]" in report["reference"]
    np.testing.assert_array_equal(ref[...], X)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: check_rules(3, ()), "`fn` must be a function"),
        (lambda: check_rules(jnp.sin, X), r"`args` must be a tuple.*\(x,\)"),
        (lambda: check_rules(jnp.sin, (X,), skip="grad"), r"`skip` holds \['grad'\]"),
        (lambda: check_rules(lambda x: None, (X,)), "returns no arrays"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
