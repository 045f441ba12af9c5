"""`while_loop`: `lax.while_loop` with reverse mode."""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxext import _compat
from jaxext._jaxprs.effects import without_refs
from jaxext._jaxprs.routine import refuse_reverse_mode
from jaxext._jaxprs.tracing import call, is_inexact, lift_constants, trace, types
from jaxext.axes._array import NamedArray
from jaxext.axes._axis import Axis
from jaxext.axes._trees import Sliced, take_arrays
from jaxext.loops._body import Body, trace_body
from jaxext.loops._policy import Remat, as_policy
from jaxext.loops._whiles.online import Arrays, Chunking
from jaxext.loops._whiles.sweeps import with_reverse_mode
from jaxext.loops._whiles.transposition import cannot_rerun_while, obstacle_in, reversible

_Carry = TypeVar("_Carry")


def _rule(remat: Remat, max_steps: int | None) -> Chunking | int | None:
    if remat is None:
        return None
    policy = as_policy(remat)
    saves = policy.save_block_internals
    offloads = (
        "offload" in (policy.save_carries, policy.save_inputs) or policy.offload_block_internals
    )
    if offloads or not isinstance(saves, bool):
        raise ValueError(
            f"`remat` is {remat!r}, but a `while_loop` keeps only carries, on the device. Use a "
            "size such as '1MiB', 'full', or ScanCheckpointPolicy(checkpoints=k)."
        )
    if isinstance(policy.memory_budget, int):
        return policy.memory_budget
    if policy.checkpoints:
        return Chunking(1, max(policy.checkpoints - 1, 1))
    if not policy.save_carries:
        return Chunking(1, max((max_steps or 2**24).bit_length(), 1))
    if max_steps is None:
        raise ValueError(
            f"With `remat={remat!r}` the memory depends on the number of steps, so `max_steps` "
            "must be given. Or leave `remat` out, which needs no bound."
        )
    most = max(max_steps, 1)
    blocks = math.isqrt(most) if policy.nested is True else min(policy.nested or 1, most)
    return Chunking(-(-most // blocks), blocks)


def while_loop(
    cond: Callable[[_Carry], ArrayLike | NamedArray],
    body: Callable[[_Carry], _Carry],
    init: _Carry,
    *,
    max_steps: int | None = None,
    remat: Remat = None,
) -> _Carry:
    """`lax.while_loop`, with forward and reverse mode in bounded memory.

    It takes time for the steps that it makes, not for `max_steps`, under `vmap` too.

    ```python
    def root(a):
        return jx.while_loop(lambda r: abs(r * r - a) > 1e-5, lambda r: (r + a / r) / 2, a)

    jax.grad(root)(4.0)  # 0.25
    ```

    Args:
        cond: Whether to go on from a carry, as a bool scalar.
        body: The next carry.
        init: The first carry, which may hold named arrays and leaves that are not arrays.
        max_steps: Stop after this many steps, whatever `cond` says.
        remat: What the gradient keeps. By default that is up to 512 recent carries within 16 MiB,
            and 17 earlier ones. It may be a memory budget such as "1MiB", "full" or
            `ScanCheckpointPolicy(checkpoints=k)`, and with `max_steps` a bool or "nested".
    """
    for name, fn in (("cond", cond), ("body", body)):
        if not callable(fn):
            raise TypeError(f"`{name}` must be a function of the carry, got {fn!r}.")
    is_number = isinstance(max_steps, int | np.integer) and not isinstance(max_steps, bool)
    if max_steps is not None and not (is_number and 0 <= max_steps < 2**31):
        raise ValueError(
            f"`max_steps` must be None or a Python integer from 0 to 2**31 - 1, got {max_steps!r}. "
            "A bound that is traced belongs in `cond`."
        )
    max_steps = None if max_steps is None else int(max_steps)
    rule = _rule(remat, max_steps)
    nothing = Sliced(Axis("step", 1), [], [], take_arrays(((), {}))[1])

    def trace_from(init: _Carry) -> Body:
        with reversible():
            return trace_body(lambda carry: (body(carry), None), init, nothing)

    traced = trace_from(init)

    def test(state: tuple[Arrays, Array | None]) -> Array:
        found = take_arrays(cond(traced.carry.fill(state[0])))[0]
        if len(found) != 1 or jnp.shape(found[0]) or jnp.result_type(found[0]) != jnp.bool_:
            raise TypeError(f"`cond` must return one bool scalar, but returned {types(found)}.")
        if state[1] is None or max_steps is None:
            return found[0]
        return found[0] & (state[1] < max_steps)

    def advance(state: tuple[Arrays, Array | None]) -> tuple[Arrays, Array | None]:
        return call(step, *traced.consts, *state[0]), None if state[1] is None else state[1] + 1

    if jax.sharding.get_abstract_mesh().manual_axes:
        # Devices that stop at different steps end with different floats, and different cotangents.
        (go,) = trace(lambda *first: [test((list(first), None))], types(traced.init)).out_avals
        axes = _compat.varying_axes(go)
        own = [_compat.vary(x, axes) if is_inexact(jax.typeof(x)) else x for x in traced.init]
        if types(own) != types(traced.init):
            traced = trace_from(traced.carry.fill(own))
    step = with_reverse_mode(traced.step)
    count, avals = None if max_steps is None else jnp.int32(0), types(traced.init)
    whole = trace(lambda *first: lax.while_loop(test, advance, (list(first), count))[0], avals)
    jaxpr, consts = lift_constants(whole)
    pure = without_refs(jaxpr)
    loops = (eqn.params for eqn in pure.jaxpr.eqns if eqn.primitive is lax.while_p)
    obstacle = next(filter(None, map(obstacle_in, loops)), None)
    run = functools.partial(call, with_reverse_mode(pure.jaxpr, rule, max_steps))
    results = pure.apply(run, [*consts, *traced.init])
    if obstacle:
        results = refuse_reverse_mode(results, cannot_rerun_while(obstacle))
    return traced.carry.fill(results)
