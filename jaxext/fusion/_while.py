"""Reverse mode through `lax.while_loop`, for code that is fused.

JAX's forward mode leaves one loop that carries both the state and its tangent, and has no way to
transpose that. This is the way. It runs the loop again, keeping the states of the last chunk of
steps, and those at the starts of a few earlier chunks: one for each prefix of the chunk's number in
binary. Memory is then bounded, and `c` chunks cost about `1 + log2(c) / 2` more forward passes.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import ad, ad_util, batching, core, mlir, pe
from jaxext.loops._buffers import allocate
from jaxext.loops._jaxprs import Jaxpr, Mask, as_rerun, call, either, pick, prune, spread

#: The states of one chunk take about this much, within these lengths.
_CHUNK_BYTES, _SHORTEST_CHUNK, _LONGEST_CHUNK = 2**24, 4, 256
_MOST_STEPS = 2**31 - 1

_inside = jax.make_user_context(False)

#: Whether any element holds. Under `vmap` it takes in the batch, so that the loops stay in step.
any_lane_p = core.Primitive("any_lane")
any_lane_p.def_abstract_eval(lambda x: x.update(shape=(), sharding=x.sharding.update(spec=jax.P())))
any_lane_p.def_impl(jnp.any)
batching.primitive_batchers[any_lane_p] = lambda args, dims: (any_lane_p.bind(*args), None)
mlir.register_lowering(any_lane_p, mlir.lower_fun(jnp.any, multiple_results=False))


class _State(NamedTuple):
    """An element that has finished keeps the last state at which the body ran, as that is safe."""

    go: Array
    carries: list[Array]


def _where(go: Array, new: Array, old: Array) -> Array:
    """The loop's test has the leading axes of each carry."""
    return jnp.where(go.reshape(go.shape + (1,) * (new.ndim - go.ndim)), new, old)


def sweep_back(
    start: _State,
    goes_on: Callable[[Array], Array],
    step: Callable[[_State], _State],
    pull: Callable[[_State, Any], Any],
    cotangents: Any,
) -> Any:
    """Apply `pull` at each state that `step` reaches from `start`, the last one first."""
    nbytes = sum(_compat.nbytes(jax.typeof(x)) for x in jax.tree.leaves(start))
    chunk = 2 ** int(np.log2(np.clip(_CHUNK_BYTES / nbytes, _SHORTEST_CHUNK, _LONGEST_CHUNK)))
    slots = (_MOST_STEPS // chunk).bit_length() + 1

    def row(i: Array) -> Array:
        """The first state of a chunk goes to the slot for the number of bits set in `i`."""
        return lax.select(i & (chunk - 1) == 0, chunk + lax.population_count(i), i & (chunk - 1))

    def read(tape: _State, i: Array) -> _State:
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, row(i), 0, False), tape)

    def write(tape: _State, i: Array, state: _State) -> _State:
        return jax.tree.map(
            lambda x, y: lax.dynamic_update_index_in_dim(x, y, row(i), 0), tape, state
        )

    def one_chunk(carry: tuple[Array, Array, _State, Any]) -> tuple[Array, Array, _State, Any]:
        first, stop, tape, cotangents = carry
        end, _, tape = lax.while_loop(
            lambda c: (c[0] < stop) & goes_on(c[1].go),
            lambda c: (c[0] + 1, step(c[1]), write(c[2], c[0], c[1])),
            (first, read(tape, first), tape),
        )
        begin = lax.max(end - 1, np.int32(0)) & -chunk
        back = lambda k, cotangents: pull(read(tape, end - 1 - k), cotangents)
        cotangents = lax.fori_loop(np.int32(0), end - begin, back, cotangents)
        return begin & (begin - 1), begin, tape, cotangents

    zero = jnp.int32(0)
    tape = jax.tree.map(lambda x: allocate(chunk + slots, [jax.typeof(x)])[0], start)
    carry = zero, jnp.int32(_MOST_STEPS), write(tape, zero, start), cotangents
    return lax.while_loop(lambda carry: carry[1] > 0, one_chunk, carry)[-1]


def _transpose(
    cts: Sequence[Any], args: Sequence[Any], cond: Jaxpr, body: Jaxpr, n_cond: int, n_body: int
) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, args))
    tests, consts, inits = args[:n_cond], args[n_cond:][:n_body], args[n_cond + n_body :]
    shared, moving = linear[n_cond:][:n_body], linear[n_cond + n_body :]
    while True:
        known, pullback, found, _ = pe.partial_eval_jaxpr_nounits(body, shared + moving, moving)
        if found == moving:
            break
        moving = either(moving, found)
    test, _, (is_linear,), _ = pe.partial_eval_jaxpr_nounits(cond, linear[:n_cond] + moving, False)
    if is_linear:
        raise TypeError(
            "The test of a `while_loop` reads its linear inputs, so it has no transpose."
        )
    fixed: Callable[[Sequence[Any], Mask], list[Any]] = lambda xs, mask: pick(
        xs, [not m for m in mask]
    )
    tests, consts, inits = (
        fixed(tests, linear[:n_cond]),
        fixed(consts, shared),
        fixed(inits, moving),
    )
    known, n = as_rerun(known), len(inits)
    saving = [k >= n for k in range(len(known.out_avals))]
    advance = prune(known, [not x for x in saving], keep_inputs=True)[0]
    holds = lambda carries: call(as_rerun(test), *tests, *carries)[0]

    start = _State(jnp.asarray(holds(inits)), list(map(jnp.asarray, inits)))
    # In `shard_map` the backward step may sum over devices, so none of them may leave early.
    is_joint = any(eqn.primitive.name == "pvary" for eqn in _compat.equations(pullback))
    devices = tuple(_compat.varying_axes(jax.typeof(start.go))) if is_joint else ()
    is_masked = start.go.ndim or devices

    def goes_on(go: Array) -> Array:
        go = any_lane_p.bind(go)
        return lax.pmax(go.astype(np.int32), devices) > 0 if devices else go

    def step(state: _State) -> _State:
        new = call(advance, *consts, *state.carries)
        go = state.go & holds(new)
        return _State(go, [_where(go, x, old) for x, old in zip(new, state.carries, strict=True)])

    def pull(state: _State, cotangents: tuple[list[Array], list[Array]]) -> Any:
        (totals, later), go = cotangents, state.go
        seeds = [_where(go, ct, jnp.zeros_like(ct)) for ct in later] if is_masked else later
        found = _compat.transpose(pullback, call(known, *consts, *state.carries)[n:], seeds)
        terms, earlier = found[: len(totals)], map(ad.instantiate_zeros, found[len(totals) :])

        def add(total: Array, term: Any) -> Array:
            if isinstance(term, ad_util.Zero):
                return total
            return total + term if is_masked else _where(go, total + term, total)

        pairs = zip(earlier, later, strict=True)
        return list(map(add, totals, terms)), [_where(go, ct, old) for ct, old in pairs]

    zeros = [ad_util.zeros_like_aval(aval.to_ct_aval()) for aval in pick(body.in_avals, shared)]
    seeds = [jnp.asarray(ad.instantiate_zeros(ct)) for ct in pick(cts, moving)]
    totals, firsts = sweep_back(start, goes_on, step, pull, (zeros, seeds))
    found = [*[None] * n_cond, *spread(totals, shared), *spread(firsts, moving)]
    return spread(pick(found, linear), linear)


@functools.cache
def _register() -> None:
    """JAX's own rule only raises an error, and still does for code that is not fused."""
    refuse = ad.primitive_transposes[lax.while_p]

    def rule(cts: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        jaxprs = params["cond_jaxpr"], params["body_jaxpr"]
        has_refs = any(isinstance(aval, _compat.AbstractRef) for x in jaxprs for aval in x.in_avals)
        if not _inside.value or has_refs:
            return refuse(cts, *args, **params)
        with _compat.lenient_promotion():
            return _transpose(cts, args, *jaxprs, params["cond_nconsts"], params["body_nconsts"])

    ad.primitive_transposes[lax.while_p] = rule


def reversible() -> contextlib.AbstractContextManager[object]:
    """A context in which `lax.while_loop` has a transpose. JAX's caches keep its traces apart."""
    _register()
    return _inside(True)
