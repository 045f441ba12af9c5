"""A step that is not taken passes no derivative.

Under `vmap`, a `while_loop` runs its body on every element until the last has finished, and drops
the results of the others. Their cotangents are zero, but zero times an infinite derivative is NaN,
which would reach whatever the body reads. So the derivative of a step is taken of a *guarded* copy,
which selects where plain code would multiply by zero.

`lax.cond` does that by giving each element its own copy of every operand. Here a matrix that the
batch shares stays shared: the other factor of a product is cleared instead.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxext import _compat
from jaxext._compat import AbstractRef, AxisData, Eqn, Jaxpr, Params, ad, batching, core, mlir
from jaxext._jaxprs.effects import Splittable, as_rerun, has_outward_effects
from jaxext._jaxprs.flat import lookup
from jaxext._jaxprs.masks import Mask, compact, pick, present, spread
from jaxext._jaxprs.routine import Batched, Cotangents, Dims, Duals, Routine, Tangents, vjp
from jaxext._jaxprs.tracing import body_of, call, is_inexact, prune, trace, types

Flag = Bool[Array, ""]

#: These are linear in one operand and multiply by nothing, so a zero cotangent stays zero.
_MOVES = set(
    "broadcast_in_dim convert_element_type copy name neg reduce_sum reshape rev slice split "
    "squeeze stop_gradient transpose".split()
)
#: So are these, but their result may differ between elements while that operand does not.
_READS = ("dynamic_slice", "gather", "pvary")
_PRODUCTS = ("conv_general_dilated", "dot_general")

#: `taken(go, *values)` is whether some element that has these values takes the step. Along a `vmap`
#: that maps one of them it is each element's own `go`. Along any other, it looks at all of them.
#: The first `kept` axes of `go` are of the first kind.
taken_p = core.Primitive("step_taken")


def reduced_type(go: core.ShapedArray, *_: object, kept: int) -> core.ShapedArray:
    spec = jax.P(*tuple(go.sharding.spec)[:kept])
    return go.update(shape=go.shape[:kept], sharding=go.sharding.update(spec=spec))


def evaluate_taken(go: Array, *_: Array, kept: int) -> Array:
    if go.ndim and not kept:  # The step runs, so some element takes it.
        return jnp.array(True)
    return go if go.ndim == kept else go.any(tuple(range(kept, go.ndim)))


def _batch_taken(args: Sequence[Array], dims: Dims, *, kept: int) -> tuple[Array, int | None]:
    (go, *values), (dim, *others) = args, dims
    if dim is None:
        return taken_p.bind(*args, kept=kept), None
    if any(present(others)):
        return taken_p.bind(jnp.moveaxis(go, dim, 0), *values, kept=kept + 1), 0
    return taken_p.bind(jnp.moveaxis(go, dim, -1), *values, kept=kept), None


taken_p.def_abstract_eval(reduced_type)
taken_p.def_impl(evaluate_taken)
ad.defjvp_zero(taken_p)
batching.primitive_batchers[taken_p] = _batch_taken
mlir.register_lowering(taken_p, mlir.lower_fun(evaluate_taken, multiple_results=False))


def _can_select(flag: Flag, x: Array) -> bool:
    """What the devices of a `shard_map` share is guarded after the `pvary` that hands it out."""
    return _compat.varying_axes(jax.typeof(flag)) <= _compat.varying_axes(jax.typeof(x))


def _either(flag: Flag, x: Array, otherwise: Array) -> Array:
    return lax.select(flag, x, otherwise) if _can_select(flag, x) else x


def _gate(flag: Flag, x: Array) -> Array:
    """`x`, with no derivative unless `flag` holds."""
    return _either(flag, x, lax.stop_gradient(x)) if is_inexact(jax.typeof(x)) else x


def _clear(flag: Flag, x: Array) -> Array:
    return _either(flag, x, jnp.zeros_like(x))


def _product(eqn: Eqn, go: Flag, x: Array, y: Array) -> Array:
    """The derivative of either factor sums over the batch, and so sees the other one cleared."""

    def multiply(x: Array, y: Array) -> Array:
        return _compat.bind_again(eqn, [x, y], eqn.params)[0]

    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        go, x, y = primals
        flags = [taken_p.bind(go, factor, kept=0) for factor in (x, y)]
        terms = [
            multiply(*map(_clear, flags, factors))
            for factors in ((tangents[1], y), (x, tangents[2]))
            if not any(isinstance(z, jax.custom_derivatives.SymbolicZero) for z in factors)
        ]
        result = product(go, x, y)
        total = functools.reduce(lax.add, terms) if terms else jnp.zeros_like(result)
        return result, _clear(taken_p.bind(go, x, y, kept=0), total)

    product = jax.custom_jvp(lambda go, x, y: multiply(x, y))
    product.defjvp(rule, symbolic_zeros=True)
    return product(go, x, y)


def _scan(eqn: Eqn, go: Flag, args: Sequence[Array], exposed: Mask) -> list[Array]:
    (n, count), params = _compat.scan_counts(eqn), eqn.params
    # A counter has no gate, so the batch may still share it, and the weights that it picks.
    counters = [not is_inexact(aval) for aval in types(args[n : n + count])]
    inner = [*exposed[:n], *counters, *exposed[n + count :]]

    def step(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
        found = _guarded(params["jaxpr"], inner, go, *args[:n], *carry, *x)
        return found[:count], found[count:]

    init, xs = [_gate(go, x) for x in args[n : n + count]], list(args[n + count :])
    carry, ys = lax.scan(step, init, xs, params["length"], params["reverse"], params["unroll"])
    return [*carry, *ys]


def _equation(
    eqn: Eqn, go: Flag, args: Sequence[Array], exposed: Mask, is_own: bool
) -> tuple[list[Array], Mask]:
    """The results, and which are exposed. With `is_own`, some operand is each element's own."""
    name, params, count = eqn.primitive.name, eqn.params, len(eqn.outvars)
    if name in _MOVES:
        return _compat.bind_again(eqn, args, params), [True] * count
    if name == "jit" and _compat.is_plain_call(eqn):
        return _evaluate(params["jaxpr"], exposed, go, args)
    if name == "scan":
        return _scan(eqn, go, args, exposed), [False] * count
    if name == "remat2" and not params["differentiated"]:
        run = functools.partial(_guarded, params["jaxpr"], exposed)
        run = jax.checkpoint(run, prevent_cse=bool(params["prevent_cse"]), policy=params["policy"])
        return run(go, *args), [False] * count
    flag = go if is_own else taken_p.bind(go, *args, kept=0)
    if name in _PRODUCTS and all(map(is_inexact, types(args))):
        found = [_product(eqn, go, *args)]
    elif name in _READS:
        found = [_gate(flag, x) for x in _compat.bind_again(eqn, args, params)]
    else:
        gated = [_gate(flag, x) if is_open else x for x, is_open in zip(args, exposed, strict=True)]
        found = _compat.bind_again(eqn, gated, params)
    return found, [not is_own] * count


def _hands_out(eqn: Eqn) -> bool:
    """Whether it gives the devices of a `shard_map` a value that they shared, and no gate held."""
    inside = (x for inner in _compat.inner_jaxprs(eqn) for x in _compat.equations(inner))
    is_manual = bool(jax.sharding.get_abstract_mesh().manual_axes)
    return is_manual and any(x.primitive.name == "pvary" for x in itertools.chain([eqn], inside))


def _evaluate(
    jaxpr: Jaxpr, exposed: Mask, go: Flag, args: Sequence[Array]
) -> tuple[list[Array], Mask]:
    """Run a jaxpr with guards. A value is *exposed* if its derivative could still leave the step.

    The other arguments, and all that follows from them, are each element's own and behind a gate.
    """
    body, consts = _compat.open_jaxpr(jaxpr)
    env = dict(zip([*body.constvars, *body.invars], [*consts, *args], strict=True))
    is_exposed = dict(zip(body.invars, exposed, strict=True))  # Constants are left out.

    def read(atoms: Sequence[core.Atom]) -> tuple[list[Array], list[bool | None]]:
        states = [None if isinstance(x, core.Literal) else is_exposed.get(x) for x in atoms]
        return lookup(env, atoms), states

    for eqn in body.eqns:
        operands, states = read(eqn.invars)
        is_own = False in states
        needs_guard = any(map(is_inexact, pick((x.aval for x in eqn.invars), map(bool, states))))
        if needs_guard or _hands_out(eqn):
            if eqn.primitive.name in ("jit", "remat2", "scan"):
                states = [state is not False for state in states]
            found, after = _equation(eqn, go, operands, list(map(bool, states)), is_own)
        else:
            found = _compat.bind_again(eqn, operands, eqn.params)
            after = [not is_own] * len(found) if compact(states) else []
        env.update(zip(eqn.outvars, found, strict=True))
        is_exposed.update(zip(eqn.outvars, after, strict=False))
    results, states = read(body.outvars)
    return results, [state is not False for state in states]


def _guarded(jaxpr: Jaxpr, exposed: Mask, go: Flag, *args: Array) -> list[Array]:
    found, left = _evaluate(jaxpr, exposed, go, args)
    return [_gate(go, x) if is_open else x for x, is_open in zip(found, left, strict=True)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Guarded(Splittable):
    """A loop or a step that runs as it is, and has the derivatives of its guarded copy, `smooth`.

    So the guards cost nothing until a derivative is taken. The first argument of a step is `go`.
    """

    is_step: bool

    @staticmethod
    def of(jaxpr: Jaxpr, guarded: Callable[..., Sequence[Array]], is_step: bool) -> "Guarded":
        def pull(args: Sequence[Array], wrt: Mask, cts: Cotangents) -> Cotangents:
            rerun = as_rerun(trace(guarded, types(args)))
            return vjp(functools.partial(call, rerun), args, wrt, cts)[1]

        return Guarded("masked", functools.partial(call, jaxpr), guarded, pull, is_step)

    @functools.cached_property
    def guarded(self) -> Callable[[Jaxpr], Jaxpr]:
        """The guarded copy of the routine's jaxpr."""
        return functools.cache(lambda jaxpr: trace(self.smooth, jaxpr.in_avals))

    def again(self, jaxpr: Jaxpr, args: Sequence[Array]) -> None:
        return None

    def pruned(self, jaxpr: Jaxpr, used: Mask) -> tuple[Jaxpr, Routine]:
        less, _ = prune(jaxpr, used, keep_inputs=True)
        return less, Guarded.of(less, lambda *args: pick(self.smooth(*args), used), self.is_step)

    def jvp(self, jaxpr: Jaxpr, primals: Sequence[Array], tangents: Tangents) -> Duals:
        derived, varies = ad.jvp_jaxpr(self.guarded(jaxpr), present(tangents), False)
        found = call(derived, *primals, *compact(tangents))
        return found[: len(varies)], spread(found[len(varies) :], varies)

    def batch(self, jaxpr: Jaxpr, axis: AxisData, args: Sequence[Array], dims: Dims) -> Batched:
        # A gate gives each element its own copy of a step's result, so all of those are mapped.
        wanted = 0 if self.is_step and dims[0] is not None else batching.zero_if_mapped
        count = len(jaxpr.out_avals)
        batched, mapped = batching.batch_jaxpr_axes(jaxpr, axis, tuple(dims), [wanted] * count)
        out_dims: list[int | None] = [0 if is_mapped else None for is_mapped in mapped]
        guarded = vmap_along(axis, self.smooth, dims, out_dims)
        return Guarded.of(batched, guarded, self.is_step).bind(batched, args), out_dims


def vmap_along(axis: AxisData, fn: Callable, dims: Dims, out_dims: Dims) -> Callable:
    """`jax.vmap`, for the axis that a batching rule was given."""
    name = None if axis.name is core.no_axis_name else axis.name
    axes = tuple(dims), list(out_dims)
    return jax.vmap(lambda *args: list(fn(*args)), *axes, name, axis.size, axis.spmd_name)


def masked(go: Flag, jaxpr: Jaxpr, consts: Sequence[Array], own: Sequence[Array]) -> list[Array]:
    """`jaxpr(*consts, *own)`, which has no derivative unless `go` holds.

    A `vmap` that maps `go` must map `own` too, as it does the carries of a loop.
    """
    n = len(consts)

    def guarded(go: Flag, *args: Array) -> list[Array]:
        gated = [_gate(go, x) for x in args[n:]]
        pure = _compat.without_local_refs(jaxpr)
        return _guarded(pure, [True] * n + [False] * len(gated), go, *args[:n], *gated)

    body = body_of(jaxpr)
    plain = body.replace(
        invars=[core.Var(jax.typeof(go)), *body.invars],
        debug_info=body.debug_info.with_unknown_names(),
    )
    plain = _compat.close_jaxpr(plain, _compat.open_jaxpr(jaxpr)[1])
    return Guarded.of(plain, guarded, True).bind(plain, [go, *consts, *own])


def masked_while(params: Params) -> Jaxpr:
    """A `while` with a scalar test, as a function whose steps have a derivative only if taken.

    The test's verdict is one more carry. If the step repeated the test, it might round otherwise.
    """
    cond, body = params["cond_jaxpr"], params["body_jaxpr"]
    n, m = params["cond_nconsts"], params["body_nconsts"]
    verdict, is_loud = as_rerun(cond), has_outward_effects(cond)

    def decide(*args: Array) -> Array:
        return call(verdict, *map(lax.stop_gradient, args))[0]

    def test(*args: Array) -> list[Array]:
        if is_loud:
            call(cond, *args[:-1])
        return [args[-1]]

    def step(*args: Array) -> list[Array]:
        *old, go = args[n + m :]
        new = masked(go, body, args[n : n + m], old)
        # The test sees no carry that the loop drops, as that might fail a check.
        held = [_either(go, x, y) for x, y in zip(new, old, strict=True)]
        return [*new, decide(*args[:n], *held)]

    tested, carry = cond.in_avals[:n], [*body.in_avals[m:], *cond.out_avals]
    loop = {
        "cond_jaxpr": trace(test, [*tested, *carry]),
        "body_jaxpr": trace(step, [*tested, *body.in_avals[:m], *carry]),
        "cond_nconsts": n,
        "body_nconsts": n + m,
    }

    def run(*args: Array) -> list[Array]:
        return lax.while_p.bind(*args[:n], *args, decide(*args[:n], *args[n + m :]), **loop)[:-1]

    return trace(run, [*tested, *body.in_avals])


def sums_over_devices(step: Jaxpr) -> bool:
    """Whether its transpose has a collective of `shard_map` that the step itself lacks."""
    return any(eqn.primitive.name == "pvary" for eqn in _compat.equations(step))


def _can_mask(params: Params) -> bool:
    cond, body = params["cond_jaxpr"], params["body_jaxpr"]
    if any(isinstance(aval, AbstractRef) for aval in (*cond.in_avals, *body.in_avals)):
        return False
    last = body_of(body).invars[-1:]
    is_masked = any(
        isinstance(eqn.params.get("routine"), Guarded) and eqn.invars[:1] == last
        for eqn in body_of(body).eqns
    )
    return not is_masked and not cond.out_avals[0].shape and any(map(is_inexact, body.out_avals))


def diverges_over_devices(params: Params) -> bool:
    """Whether a device of a `shard_map` may have to reverse a step of a `while` that it skips."""
    is_own = bool(_compat.varying_axes(params["cond_jaxpr"].out_avals[0]))
    return is_own and _can_mask(params) and sums_over_devices(params["body_jaxpr"])


def gains_a_batch(axis: AxisData, dims: Dims, params: Params) -> bool:
    """Whether this `vmap` is the first to give the elements of a `while` tests of their own."""
    cond, body = params["cond_jaxpr"], params["body_jaxpr"]
    if not _can_mask(params):
        return False
    n, m = params["cond_nconsts"], params["body_nconsts"]
    mapped, carry = present(dims), present(dims[n + m :])
    while not batching.batch_jaxpr(cond, axis, mapped[:n] + carry, False)[1][0]:
        _, reached = batching.batch_jaxpr(body, axis, mapped[n : n + m] + carry, carry)
        if list(reached) == carry:
            return False
        carry = list(reached)
    return True
