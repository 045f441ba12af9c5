"""What reverse mode keeps of an operation, and what XLA really holds for that.

XLA repeats cheap elementwise code inside each consumer that can take it in. So a residual such as
`1 - tanh(x)` has no buffer, and `tanh(x)` lives until the backward pass in its place.
"""

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import NamedTuple

from jaxext import _compat
from jaxext._compat import Eqn, ad, core, pe
from jaxext._jaxprs.costs import ALIASES, CHEAP, COSTLY, as_compiled, device_bytes, peak_bytes
from jaxext._jaxprs.flat import variables
from jaxext._jaxprs.masks import Mask
from jaxext._jaxprs.tracing import alone, body_of

_REPEATED = CHEAP | ALIASES | {"transpose"}
#: The derivatives of these take in the code that makes their residuals.
_FUSING = _REPEATED | COSTLY | {"reduce_sum"}
#: The sources of a value may have so many times its elements, for a scale or a mean beside it.
_SLACK = 1.25


class Kept(NamedTuple):
    """Positions among an operation's operands and then its results, and its other bytes."""

    positions: tuple[int, ...] = ()
    inner_bytes: int = 0

    @classmethod
    def of(cls, kept: Collection[core.Var], own: Sequence[core.Atom]) -> "Kept":
        at = {x: k for k, x in reversed(list(enumerate(own))) if isinstance(x, core.Var)}
        inner_bytes = device_bytes(x.aval for x in kept if x not in at)
        return cls(tuple(sorted(at[x] for x in kept if x in at)), inner_bytes)


class Needs(NamedTuple):
    """What the derivative of an operation takes from its first run."""

    varies: Mask  # The results that have a derivative.
    residuals: Kept = Kept()  # As JAX has them.
    held: Kept = Kept()  # As XLA has them.
    is_fusing: bool = False
    scratch: int = 0


def sources_of(
    values: Iterable[core.Var],
    eqns: Iterable[Eqn],
    stored: Container[core.Var],
    size: Callable[[core.Var], int],
) -> set[core.Var]:
    """What XLA holds so that fused code can read some values, given those that are `stored`."""
    sources: dict[core.Var, set[core.Var]] = {}

    def of(values: Iterable[core.Var]) -> set[core.Var]:
        return set().union(*(sources.get(x, (x,)) for x in values))

    def elements(x: core.Var) -> float:
        return size(x) and size(x) / _compat.physical_type(x.aval)[1].itemsize

    for eqn in eqns:
        if eqn.primitive.name in _REPEATED:
            found = of(variables(eqn.invars))
            least = sum(map(elements, found)) / _SLACK
            sources |= {x: found for x in eqn.outvars if x not in stored and elements(x) >= least}
    return of(values)


def needs_of(eqn: Eqn, moving: Mask, is_loop: bool) -> Needs:
    if not any(moving):
        return Needs([False] * len(eqn.outvars))
    jvp, varies = ad.jvp_jaxpr(alone(eqn), list(moving), False)
    if is_loop or not any(varies):
        return Needs(varies)
    unknown = [False] * len(moving) + [True] * sum(moving)
    known, linear, later, _ = pe.partial_eval_jaxpr_nounits(jvp, unknown, False)
    count, body = later.count(False), body_of(known)
    results, kept = slice(min(count, len(varies))), slice(count, None)
    residuals = Kept.of(set(variables(body.outvars[kept])), [*body.invars, *body.outvars[results]])

    first, second = as_compiled(known), as_compiled(linear)
    others = [x for x in second.eqns if x.primitive.name not in _FUSING]
    read = {x for other in others for x in variables(other.invars)}
    whole = (x for x, y in zip(first.outputs[kept], second.inputs, strict=False) if y in read)
    stored = set(variables([*whole, *first.outputs[results]]))
    held = sources_of(
        variables(first.outputs[kept]), first.eqns, stored, lambda x: device_bytes([x.aval])
    )
    scratch = peak_bytes(linear).best if any(_compat.inner_jaxprs(eqn)) else 0
    own = [*first.inputs, *first.outputs[results]]
    return Needs(varies, residuals, Kept.of(held, own), not others, scratch)
