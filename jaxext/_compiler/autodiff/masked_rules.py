"""Follow the live lanes of a cotangent through JAX's own backward rule for a call.

The rule of a factorisation or of a custom function multiplies the cotangent by values of the
forward pass, which may be NaN where the cotangent is dead. So the rule is traced, and run with a
mask beside each value that comes from the cotangent. The value is set to zero outside its mask.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, Params, core
from jaxext._jaxprs.calls import CUSTOM_CALLS, TRANSPARENT_CALLS, callee

#: They move or add up their float operands, so on ones and zeros they show which lanes they use.
_MOVES = """
    broadcast_in_dim broadcast_to concatenate cumsum dynamic_slice dynamic_update_slice gather pad
    reduce_sum reduce_window_sum reshape rev scatter scatter-add slice split squeeze stack tile
    transpose unstack
""".split()
#: Lane by lane, they are zero where their first operand is.
_SCALES = """
    conj convert_element_type copy div imag neg real reduce_precision scatter-mul stop_gradient
""".split()
_SUMS = "add add_any complex sub".split()
#: With these a custom rule clips a cotangent. Whether a zero stays one depends on the bounds.
_CLIPS = "abs clamp max min sign tanh".split()


class Masked(NamedTuple):
    """A value of a rule.

    Attributes:
        live: If it comes from the cotangent, a mask of its shape outside of which it is zero.
        is_zero: Whether it is the constant zero, as the start of a sum or the side of a `where` is.
    """

    x: Array
    live: Array | None = None
    is_zero: bool = False

    def mask(self) -> Array:
        return jnp.full(jnp.shape(self.x), not self.is_zero) if self.live is None else self.live


def _is_inexact(x: Array) -> bool:
    return bool(jnp.issubdtype(jax.typeof(x).dtype, np.inexact))


def _cleaned(x: Array, live: Array | None) -> Masked:
    if live is None or not _is_inexact(x):
        return Masked(x)
    live = jnp.broadcast_to(live, jnp.shape(x))
    return Masked(lax.select(live, x, jnp.zeros_like(x)), live)


def _bind(eqn: Eqn, *args: Array) -> list[Array]:
    out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def _marks(arg: Masked) -> Array:
    """Ones on the live lanes of a float. An index stays as it is."""
    return arg.mask().astype(jax.typeof(arg.x).dtype) if _is_inexact(arg.x) else arg.x


def run(jaxpr: Jaxpr, args: Sequence[Masked]) -> list[Masked]:
    jaxpr, consts = _compat.open_jaxpr(jaxpr)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(Masked, consts), *args], strict=True))

    def read(atom: core.Atom) -> Masked:
        if isinstance(atom, core.Literal):
            return Masked(atom.val, is_zero=not np.any(np.asarray(atom.val)))
        return env[atom]

    for eqn in jaxpr.eqns:
        env.update(zip(eqn.outvars, _equation(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _equation(eqn: Eqn, args: Sequence[Masked]) -> Sequence[Masked]:
    name = eqn.primitive.name
    if inner := callee(eqn, TRANSPARENT_CALLS):
        return run(inner, args)
    if all(arg.live is None for arg in args):
        is_zero = name in ("broadcast_in_dim", "broadcast_to", "convert_element_type")
        is_zero = is_zero and args[0].is_zero
        return [Masked(x, None, is_zero) for x in _bind(eqn, *(arg.x for arg in args))]
    if rule := _RULES.get(name):
        return rule(eqn, args)
    results = _bind(eqn, *(arg.x for arg in args))
    if not any(map(_is_inexact, results)):
        return list(map(Masked, results))
    return list(map(_cleaned, results, _live_results(eqn, args, results)))


def _live_results(
    eqn: Eqn, args: Sequence[Masked], results: Sequence[Array]
) -> Sequence[Array | None]:
    """The masks of an equation's results. `None` leaves every lane live."""
    name, params = eqn.primitive.name, eqn.params
    masks = [arg.live for arg in args if arg.live is not None]
    if name in _MOVES:
        return [x != 0 for x in _bind(eqn, *map(_marks, args))]
    if name in _SCALES:
        return [args[0].live]
    if name in _SUMS:
        return [args[0].mask() | args[1].mask()]
    if name in _CLIPS:
        return [functools.reduce(jnp.logical_or, masks, results[0] != 0)]
    if inner := callee(eqn, CUSTOM_CALLS):
        # The call stays, for the sake of its own derivative. Only its masks come from its body.
        return [result.live for result in run(inner, args)]
    match name:
        case "mul":
            return [functools.reduce(jnp.logical_and, masks)]
        case "select_n":
            return [lax.select_n(args[0].x, *(case.mask() for case in args[1:]))]
        case "select_and_scatter_add" | "select_and_gather_add":
            return [_bind(eqn, _marks(args[0]), args[1].x)[0] != 0]
        case "triangular_solve" | "tridiagonal_solve":
            axis = -2 if params.get("left_side", True) else -1
            return [args[-1].mask().any(axis, keepdims=True)]
        case "fft":
            return [masks[0].any(range(-len(params["fft_lengths"]), 0), keepdims=True)]
        case "custom_linear_solve":
            found = _live_in_solution(params, args)
            return [*found, *[None] * (len(results) - len(found))]
    return [None] * len(results)


def _live_in_solution(params: Params, args: Sequence[Masked]) -> Sequence[Array | None]:
    """The operands are the constants of four functions, and then the right-hand sides."""
    lengths, jaxprs = params["const_lengths"], params["jaxprs"]
    sides = args[sum(lengths) :]
    if all(eqn.primitive.name != "while" for eqn in _compat.equations(jaxprs.solve)):
        consts = args[lengths.matvec + lengths.vecmat :][: lengths.solve]
        return [result.live for result in run(jaxprs.solve, [*consts, *sides])]

    # An iteration starts from a guess that has no mask. But the inverse of a matrix is a polynomial
    # in it, so the solution lies in the lanes that repeated products reach.
    def spread(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        vector = [Masked(side.x, mask) for side, mask in zip(sides, state[1], strict=True)]
        product = run(jaxprs.matvec, [*args[: lengths.matvec], *vector])
        pairs = [(x.mask(), y.mask()) for x, y in zip(vector, product, strict=True)]
        has_grown = functools.reduce(jnp.logical_or, [(new & ~old).any() for old, new in pairs])
        return has_grown, [old | new for old, new in pairs]

    start = jnp.array(True), [side.mask() for side in sides]
    return lax.while_loop(lambda state: state[0], spread, start)[1]


def _dot(eqn: Eqn, args: Sequence[Masked]) -> list[Masked]:
    """The other factor is cleared where it meets only dead lanes, as the sum would spread a NaN."""
    summed, batch = eqn.params["dimension_numbers"]
    factors, live = [arg.x for arg in args], None
    free = [
        [a for a in range(jnp.ndim(x)) if a not in (*summed[k], *batch[k])]
        for k, x in enumerate(factors)
    ]
    shape, count = _compat.shape_of(eqn.outvars[0]), len(batch[0])
    for k, other in ((0, 1), (1, 0)):
        if (mask := args[k].live) is None:
            continue
        mask = mask.transpose(*batch[k], *summed[k], *free[k])
        inner = count + len(summed[k])
        met = mask.any(range(inner, mask.ndim))
        met = met.reshape(*met.shape, *[1] * len(free[other]))
        met = met.transpose(np.argsort([*batch[other], *summed[other], *free[other]]).tolist())
        factors[other] = _cleaned(factors[other], met).x
        first = count + k * len(free[0])
        axes = [*range(count), *range(first, first + len(free[k]))]
        rows = lax.broadcast_in_dim(mask.any(range(count, inner)), shape, axes)
        live = rows if live is None else live & rows
    return [_cleaned(_bind(eqn, *factors)[0], live)]


def _convolution(eqn: Eqn, args: Sequence[Masked]) -> list[Masked]:
    """Like `_dot`. The transpose, run on masks, tells where the other factor meets live lanes."""
    (counts,), transpose = jax.vjp(functools.partial(_bind, eqn), *map(_marks, args))
    met = transpose([jnp.ones_like(counts)])
    factors = [
        arg.x if arg.live is not None else _cleaned(arg.x, count != 0).x
        for arg, count in zip(args, met, strict=True)
    ]
    return [_cleaned(_bind(eqn, *factors)[0], counts != 0)]


def _pack(values: Sequence[Masked]) -> list[tuple[Array, Array | None]]:
    """For a loop or a branch, whose types must not change: every float has a mask."""
    return [(v.x, v.mask() if _is_inexact(v.x) else None) for v in values]


def _unpack(pairs: Sequence[tuple[Array, Array | None]]) -> list[Masked]:
    return [Masked(*pair) for pair in pairs]


def _cond(eqn: Eqn, args: Sequence[Masked]) -> list[Masked]:
    if eqn.params.get("branches_platforms"):  # Only its lowering knows which branch runs.
        found = [run(branch, args[1:]) for branch in eqn.params["branches"]]
        sides = zip(*found, strict=True)
        lives = [functools.reduce(jnp.logical_or, map(Masked.mask, x)) for x in sides]
        return list(map(_cleaned, _bind(eqn, *(arg.x for arg in args)), lives))

    def side(jaxpr: Jaxpr) -> Callable[[], object]:
        return lambda: _pack(run(jaxpr, args[1:]))

    return _unpack(lax.switch(args[0].x, list(map(side, eqn.params["branches"]))))


def _scan(eqn: Eqn, args: Sequence[Masked]) -> list[Masked]:
    (n_consts, n_carries), params = _compat.scan_counts(eqn), eqn.params
    consts, start, xs = args[:n_consts], args[n_consts:][:n_carries], args[n_consts + n_carries :]

    def step(carries: list, slices: list) -> tuple[list, list]:
        out = _pack(run(params["jaxpr"], [*consts, *_unpack(carries), *_unpack(slices)]))
        return out[:n_carries], out[n_carries:]

    pairs = [(x.x, x.live) for x in xs]
    carries, ys = lax.scan(step, _pack(start), pairs, params["length"], params["reverse"])
    return _unpack([*carries, *ys])


def _while(eqn: Eqn, args: Sequence[Masked]) -> list[Masked]:
    n_cond, n_body = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]

    def test(carries: list) -> Array:
        return run(eqn.params["cond_jaxpr"], [*args[:n_cond], *_unpack(carries)])[0].x

    def step(carries: list) -> list:
        new = _pack(run(eqn.params["body_jaxpr"], [*args[n_cond:][:n_body], *_unpack(carries)]))
        if not jnp.ndim(go := test(carries)):
            return new

        def choose(new: Array, old: Array) -> Array:  # Under `vmap` each element has a test.
            return lax.select(lax.broadcast_in_dim(go, new.shape, range(go.ndim)), new, old)

        return jax.tree.map(choose, new, carries)

    start = _pack(args[n_cond + n_body :])
    return _unpack(lax.while_loop(lambda carries: jnp.any(test(carries)), step, start))


_RULES: dict[str, Callable[[Eqn, Sequence[Masked]], Sequence[Masked]]] = {
    "cond": _cond,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "scan": _scan,
    "while": _while,
}
