"""The primitives that call a jaxpr, and whose code they call."""

import os
import weakref
from collections.abc import Collection

import jax

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr

#: These only call their jaxpr. From jax 0.11, `eval_jaxpr` stands for `call` and `closed_call`.
PLAIN_CALLS = frozenset({"call", "closed_call", "eval_jaxpr", "jit"})
#: These have the values and the derivatives of their jaxpr, whatever they say of how it runs.
TRANSPARENT_CALLS = PLAIN_CALLS | {"fused", "remat2"}
#: These have the values of their jaxpr, and derivative rules of their own.
CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})
#: The parameter that holds the body of each kind of loop.
LOOP_BODIES = {"scan": "jaxpr", "while": "body_jaxpr"}

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_JAX = os.path.dirname(jax.__file__) + os.sep
_OPS = os.path.join(PACKAGE, "ops") + os.sep
_sizes: weakref.WeakKeyDictionary[Jaxpr, int] = weakref.WeakKeyDictionary()


def callee_key(eqn: Eqn) -> str:
    """The parameter that holds the jaxpr of a call."""
    return "jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"


def callee(eqn: Eqn, calls: Collection[str]) -> Jaxpr | None:
    """The jaxpr that an equation calls, if its primitive is among `calls`."""
    return eqn.params[callee_key(eqn)] if eqn.primitive.name in calls else None


def inlined_size(jaxpr: Jaxpr) -> int:
    """The number of equations if each had its own copy of the jaxprs inside it, at any depth.

    That can be exponential in the depth of the calls, but each jaxpr is counted only once.
    """
    body = _compat.open_jaxpr(jaxpr)[0]
    if body not in _sizes:
        inside = (inner for eqn in body.eqns for inner in _compat.inner_jaxprs(eqn))
        _sizes[body] = len(body.eqns) + sum(map(inlined_size, inside))
    return _sizes[body]


def is_users(file: str | None, with_ops: bool = False) -> bool:
    """Whether a source file is neither JAX's nor ours. `with_ops` takes in the kernels of `ops`."""
    if not file or not _compat.source_info_util.is_user_filename(file):
        return False
    return not file.startswith(PACKAGE) or (with_ops and file.startswith(_OPS))


def function_name(fn: object) -> str:
    return getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)


def source_file(jaxpr: Jaxpr) -> str | None:
    return _compat.open_jaxpr(jaxpr)[0].debug_info.func_filename


def is_library_call(eqn: Eqn) -> bool:
    """Whether an equation calls a jitted function of JAX's or ours, or one of JAX's with a rule.

    The trace of such a function has the lines of its first caller, or no line of the user's at all.
    """
    if inner := callee(eqn, CUSTOM_CALLS):
        return (source_file(inner) or "").startswith(_JAX)
    return eqn.primitive.name == "jit" and not is_users(source_file(eqn.params["jaxpr"]))
