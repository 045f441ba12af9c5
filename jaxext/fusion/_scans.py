"""Take a `scan` equation apart, and write one in its place."""

from collections.abc import Callable, Container, Sequence

from jax import lax
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._jaxprs.calls import CUSTOM_CALLS, LOOP_BODIES, TRANSPARENT_CALLS
from jaxext._jaxprs.masks import T
from jaxext._jaxprs.tracing import Aval, call, trace

#: What these hold may have loops.
_AROUND = {*CUSTOM_CALLS, *LOOP_BODIES, *TRANSPARENT_CALLS, "cond"}
#: It takes a loop's constants, carries and rows, and gives its carries and rows.
Step = Callable[[Sequence[Array], Sequence[Array], Sequence[Array]], list[Array]]


def groups(eqn: Eqn, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """Of something for each operand of a loop: that for its constants, carries and stacks."""
    fixed, carried = _compat.scan_counts(eqn)
    return [*items[:fixed]], [*items[fixed:][:carried]], [*items[fixed + carried :]]


def is_plain_scan(eqn: Eqn) -> bool:
    if eqn.primitive.name != "scan" or eqn.effects:
        return False
    avals: list[Aval] = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    return all(map(_compat.is_meshless_array, avals))


@_compat.weakref_lru_cache
def has_scans(jaxpr: Jaxpr) -> bool:
    return any(eqn.primitive.name == "scan" for eqn in _compat.equations(jaxpr))


def with_loops(
    jaxpr: Jaxpr, rewrite: Callable[[Eqn], Eqn], shut: Container[str] = ()
) -> Jaxpr | None:
    """The jaxpr with each equation rewritten, the inner loops first, if any of them changes."""

    def enters(eqn: Eqn) -> bool:
        return eqn.primitive.name in _AROUND and eqn.primitive.name not in shut

    with _compat.internal_tracing():
        found = _compat.map_equations(jaxpr, rewrite, enters)
    return None if found is jaxpr else found


def step_of(jaxpr: Jaxpr) -> Step:
    return lambda fixed, carry, rows: call(jaxpr, *fixed, *carry, *rows)


def scan_like(
    like: Eqn, step: Step, fixed: Sequence[Array], start: Sequence[Array], stacks: Sequence[Array]
) -> list[Array]:
    """Run a loop with the steps of another."""

    def body(carry: Sequence[Array], rows: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        found = step(fixed, carry, rows)
        return found[: len(start)], found[len(start) :]

    options = {key: like.params[key] for key in ("length", "reverse", "unroll")}
    carry, results = lax.scan(body, [*start], stacks, **options)
    return [*carry, *results]


def in_place_of(
    like: Eqn, run: Callable[..., list[Array]], operands: list[core.Atom], known: list[core.Var]
) -> Eqn:
    """A call of a function, at the line of a loop. Its first results are the `known` variables."""

    def at_line(*args: Array) -> list[Array]:
        with _compat.source_info_util.user_context(like.source_info.traceback):
            return run(*args)

    jaxpr = trace(at_line, [x.aval for x in operands])
    outvars = [*known, *map(core.Var, jaxpr.out_avals[len(known) :])]
    params = {"call_jaxpr": jaxpr}
    return like.replace(operands, outvars, primitive=core.closed_call_p, params=params)
