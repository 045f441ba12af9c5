"""`eqx.error_if` in a kernel: the kernel records the failure, and a callback raises it after."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, core
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Builder, Values
from jaxext._compiler.ir.nodes import Buffer, Value
from jaxext._compiler.ir.types import BOOL, I32, U32

Raiser = Callable[[np.ndarray], object]
#: Added to a message's number, so that zero, which an output starts as, is below them all.
_BIAS = 2**31


class Check(NamedTuple):
    """Two scalar outputs of a kernel, in which all programs take the maximum.

    Attributes:
        earliness: Zero unless the check has failed, and the larger the earlier it did.
        message: The argument of `fail`, plus `_BIAS`.
    """

    earliness: Buffer
    message: Buffer
    fail: Raiser


def failure(eqn: Eqn) -> tuple[Raiser, core.Atom] | None:
    """If an equation is the branch in `eqx.error_if`, what it calls, and with which operand."""
    if eqn.primitive.name != "cond" or len(eqn.params["branches"]) != 2:
        return None
    body = _compat.open_jaxpr(eqn.params["branches"][1])[0]
    first = next((x for x in body.eqns if x.primitive.name == "pure_callback"), None)
    fn = first and getattr(first.params["callback"], "callback_func", None)
    name = getattr(fn, "__module__", None), getattr(fn, "__name__", None)
    if not first or not fn or name != ("equinox._errors", "raises"):
        return None
    (index,) = first.invars
    if isinstance(index, core.Literal):
        return fn, index
    return (fn, eqn.invars[1 + body.invars.index(index)]) if index in body.invars else None


def is_check(jaxpr: _compat.Jaxpr) -> bool:
    """Whether a jaxpr is `eqx.error_if`: a look across the batch, and the branch that fails."""
    if not any(x.primitive.name == "unvmap_any" for x in _compat.open_jaxpr(jaxpr)[0].eqns):
        return False
    eqns = list(_compat.equations(jaxpr))
    return any(map(failure, eqns)) and not any(x.primitive.name in ("scan", "while") for x in eqns)


class Recorder:
    """Builds the checks of one kernel. A clock ticks at each, to tell which failed first."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self.checks: list[Check] = []

    def _pooled(self, fn: str, x: Value) -> Value:
        """If `x` reduces over the batch, each group of programs may take its own part."""
        x = (x.args_of("convert") or [x])[0] if fn == "or" else x
        is_reduction = isinstance(x.op, nodes.ReduceOp) and x.op.fn == fn
        return self.b.pool(fn, x) if is_reduction else x

    def add(self, fails: Value, message: Value, fail: Raiser) -> None:
        b = self.b
        if not self.checks:
            self._clock = b.alloc("clock", (), I32, level=0)
            self._failed = b.alloc("failed", (), BOOL, level=0)
        self.checks.append(check := Check(Buffer("early", (), I32), Buffer("what", (), U32), fail))
        # The message is the largest of the whole batch at the time of the failure. Groups can add
        # theirs apart if the check runs once, or if there is only one message.
        runs_once = not any(frame.is_loop for frame in b.frames)
        if runs_once or message.number is not None:
            fails, message = self._pooled("or", fails), self._pooled("max", message)
        biased = b.map("add", b.convert(b.convert(message, I32), U32), _BIAS)
        now = b.map("min", b.map("add", b.load(b.whole(self._clock)), 1), 2**31 - 2)
        b.store(b.whole(self._clock), now)
        if runs_once:
            b.accumulate("max", b.whole(check.message), biased)

        def record() -> Values:
            b.store(b.whole(self._failed), b.const(True, BOOL))
            b.accumulate("max", b.whole(check.earliness), b.map("sub", 2**31 - 1, now))
            if not runs_once:
                b.accumulate("max", b.whole(check.message), biased)
            return ()

        is_first = b.map("not", b.load(b.whole(self._failed)))
        b.branch(b.both(b.convert(fails, BOOL), is_first), record, lambda: ())


def checked(
    groups: Sequence[Sequence[tuple[int, int, Raiser]]],
    arrays: dict[int, Array],
    results: Sequence[Array],
) -> list[Array]:
    """The results, unless a check has failed. Each group has a clock, and they ran in this order.

    A check is a `Check` with numbers in place of its buffers.
    Every result waits for the branch, so that XLA can neither drop it nor run ahead of it. A
    callback with an effect would do that too, but would slow every call down.
    """
    records = [[(arrays[early], arrays[what]) for early, what, _ in group] for group in groups]
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]

    def fail(records: list[list[tuple[Array, Array]]]) -> list[np.ndarray]:
        for group, found in zip(groups, records, strict=True):
            earliness, messages = np.array(found, np.int64).T
            if earliness.any():
                first = earliness.argmax()
                *_, raise_error = group[first]
                raise_error(np.array(messages[first] - _BIAS, np.int32))
        raise AssertionError("A failed check must raise its error.")

    failed = jnp.stack([earliness for found in records for earliness, _ in found]).any()
    return lax.cond(failed, lambda: jax.pure_callback(fail, types, records), lambda: list(results))
