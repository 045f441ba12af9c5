"""The derivatives of pure operations, which are JAX's own."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import equations
from jaxext._compiler.autodiff import masked_rules
from jaxext._compiler.autodiff.masked_rules import Masked
from jaxext._compiler.frontend.importer import apply
from jaxext._compiler.frontend.reader import specialize, trace
from jaxext._compiler.ir.builder import Builder, Values
from jaxext._compiler.ir.evaluate import ELEMENTWISE, PureFunction
from jaxext._compiler.ir.nodes import MapOp, PrimitiveOp, PureOp, Value
from jaxext._jaxprs.calls import CUSTOM_CALLS, PLAIN_CALLS
from jaxext._jaxprs.masks import Mask, pick, present, spread

Maybe = Sequence[Value | None]

LANEWISE = {*ELEMENTWISE, "keep", "recall"} | set(
    """
    acos acosh add_any asin asinh atan atanh cbrt clamp complex conj convert_element_type copy cosh
    digamma erf erf_inv erfc exp2 imag integer_pow lgamma log2 logistic one_minus_square polygamma
    pow real round select_n sinh square tan
    """.split()
)
_WRAPPERS = PLAIN_CALLS | CUSTOM_CALLS


def _derivative(
    fn: PureFunction, inputs: Mask, outputs: Mask, reverse: bool, *args: Array
) -> Sequence[Array]:
    """The JVP or the VJP of `fn`. `args` are its arguments, and then the chosen (co)tangents."""
    primals, vectors = args[: len(inputs)], args[len(inputs) :]

    def restricted(*varying: Array) -> list[Array]:
        return pick(fn(*spread(varying, inputs, primals)), outputs)

    at = tuple(map(jnp.asarray, pick(primals, inputs)))
    if reverse:
        return jax.vjp(restricted, *at)[1](list(vectors))
    return jax.jvp(restricted, at, vectors)[1]


def _masked_vjp(fn: PureFunction, inputs: Mask, outputs: Mask, *args: Array) -> list[Array]:
    """A VJP that takes masks after its cotangents, and returns masks after its own."""
    first, last = len(inputs), len(inputs) + sum(outputs)
    given = [*map(Masked, args[:first]), *map(Masked, args[first:last], args[last:])]
    rule = specialize(_derivative, fn, inputs, outputs, True)
    found = masked_rules.run(jax.make_jaxpr(rule)(*args[:last]), given)
    return [*(ct.x for ct in found), *(ct.mask() for ct in found)]


def _nonzero(chosen: Mask, found: Values) -> Maybe:
    return spread((None if x.number == 0 else x for x in found), chosen)


def push_forward(
    b: Builder, op: PureOp, args: Values, tangents: Maybe, is_active: Callable[[Value], bool]
) -> Maybe:
    """The tangents of an operation's results. `None` is zero."""
    inputs, outputs = tuple(present(tangents)), tuple(map(is_active, op.results))
    if not any(inputs) or not any(outputs):
        return [None] * len(outputs)
    rule = specialize(_derivative, PureFunction(op), inputs, outputs, False)
    return _nonzero(outputs, apply(b, rule, *args, *filter(None, tangents)))


def is_lanewise(op: PureOp, args: Values, inputs: Sequence[bool]) -> bool:
    """Whether each lane of an operation's cotangent goes to that lane of its arguments alone."""
    if not isinstance(op, PrimitiveOp) or len(op.results) != 1:
        return isinstance(op, MapOp)
    (result,), name = op.results, op.fn.name
    if name not in _WRAPPERS:
        return name in LANEWISE and name != "clamp"  # Its bounds do not broadcast.
    if any(on and x.shape != result.shape for x, on in zip(args, inputs, strict=True)):
        return False
    rule = specialize(_derivative, PureFunction(op), tuple(inputs), (True,), True)
    return all(
        eqn.primitive.name in LANEWISE
        or eqn.primitive.name in _WRAPPERS
        or (eqn.primitive.name.startswith("broadcast") and not _compat.shape_of(eqn.invars[0]))
        for eqn in equations(trace(rule, *args, result))
    )


def pull_back(
    b: Builder, fn: PureFunction, args: Values, inputs: Sequence[bool], cotangents: Maybe
) -> Maybe:
    """The cotangents of the chosen arguments of an operation. `None` is zero."""
    rule = specialize(_derivative, fn, tuple(inputs), tuple(present(cotangents)), True)
    return _nonzero(inputs, apply(b, rule, *args, *filter(None, cotangents)))


def pull_back_masked(
    b: Builder,
    op: PrimitiveOp,
    args: Values,
    inputs: Sequence[bool],
    cotangents: Maybe,
    masks: Maybe,
) -> tuple[Maybe, Maybe]:
    """`pull_back` for cotangents that are zero outside their masks. It returns such masks too."""
    rule = specialize(_masked_vjp, PureFunction(op), tuple(inputs), tuple(present(cotangents)))
    found = apply(b, rule, *args, *filter(None, cotangents), *filter(None, masks))
    return _nonzero(inputs, found[: sum(inputs)]), spread(found[sum(inputs) :], inputs)
