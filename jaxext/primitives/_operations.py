"""The four ref primitives, and what each does to an array. They bind each other in their
derivatives, which are in `memory` and `atomic`."""

from jaxtyping import Array

from jaxext._compat import Params
from jaxext.primitives import _rules, functional
from jaxext.primitives._windows import Indices, Mask


def _load(array: Array, other: Array, mask: Mask, at: Indices, p: Params) -> tuple[None, Array]:
    return None, functional.read(array, p["access"], at, mask, other, p["poison"])


def _swap(array: Array, values: Array, mask: Mask, at: Indices, p: Params) -> tuple[Array, Array]:
    old = functional.read(array, p["access"], at, mask, poison=p["poison"])
    return functional.update("xchg", array, p["access"], at, values, mask), old


def _rmw(array: Array, values: Array, mask: Mask, at: Indices, p: Params) -> tuple[Array, Array]:
    args = p["op"], array, p["access"], at, values, mask
    old = functional.old_values(*args, reverse=p["reverse"], poison=p["poison"])
    return functional.update(*args, reverse=p["reverse"]), old


def _cas(array: Array, values: Array, mask: Mask, rest: Indices, p: Params) -> tuple[Array, Array]:
    expected, *at = rest
    return functional.compare_and_swap(array, p["access"], at, expected, values, mask)


masked_load_p = _rules.define("masked_load", _load, writes=False)
masked_swap_p = _rules.define("masked_swap", _swap)
atomic_rmw_p = _rules.define("atomic_rmw", _rmw, atomic=True)
atomic_cas_p = _rules.define("atomic_cas", _cas, atomic=True, values=2)
