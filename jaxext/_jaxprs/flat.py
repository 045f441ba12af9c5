"""A jaxpr as one list of equations, with its calls inlined."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._jaxprs.calls import is_library_call
from jaxext._jaxprs.masks import pick


class Flat(NamedTuple):
    """No variable is bound twice. `callers` has the calls around each equation, outermost first."""

    inputs: list[core.Var]
    constants: dict[core.Var, Array]
    eqns: list[Eqn]
    callers: list[tuple[Eqn, ...]]
    outputs: list[core.Atom]


def flatten(jaxpr: Jaxpr, callee: Callable[[Eqn], Jaxpr | None]) -> Flat:
    """Inline each equation for which `callee` gives a jaxpr, in time linear in the result.

    An equation of a library's function gets the source line of the call. Variables and equations
    are those of the jaxprs themselves, wherever they need not change.
    """
    flat = Flat(list(_compat.open_jaxpr(jaxpr)[0].invars), {}, [], [], [])
    bound = set(flat.inputs)

    def bind(var: core.Var) -> core.Var:
        # A jaxpr may be called twice, and its pruned copies share its variables.
        if var in bound:
            return core.Var(var.aval)
        bound.add(var)
        return var

    def inline(
        jaxpr: Jaxpr, args: Sequence[core.Atom], callers: tuple[Eqn, ...], site: Eqn | None
    ) -> list[core.Atom]:
        body, consts = _compat.open_jaxpr(jaxpr)
        env = dict(zip(body.invars, args, strict=True))
        constvars = list(map(bind, body.constvars))
        env.update(zip(body.constvars, constvars, strict=True))
        flat.constants.update(zip(constvars, consts, strict=False))  # An open jaxpr has no values.
        for eqn in body.eqns:
            operands = [env[x] if isinstance(x, core.Var) else x for x in eqn.invars]
            if (inner := callee(eqn)) is not None:
                inner_site = site or (eqn if is_library_call(eqn) else None)
                results = inline(inner, operands, (*callers, eqn), inner_site)
            else:
                results, new = list(map(bind, eqn.outvars)), eqn
                if site or results != eqn.outvars or operands != eqn.invars:
                    source = (site or eqn).source_info
                    new = eqn.replace(invars=operands, outvars=results, source_info=source)
                flat.eqns.append(new)
                flat.callers.append(callers)
            env.update(zip(eqn.outvars, results, strict=True))
        return [env[x] if isinstance(x, core.Var) else x for x in body.outvars]

    flat.outputs.extend(inline(jaxpr, flat.inputs, (), None))
    return flat


def with_shared_constants(flat: Flat) -> Flat:
    """The same code, whose equations take one variable for each array that calls have in common."""
    first = {(id(x), var.aval): var for var, x in reversed(flat.constants.items())}
    shared = {var: first[id(x), var.aval] for var, x in flat.constants.items()}

    def taking(eqn: Eqn) -> Eqn:
        operands = [shared.get(x, x) if isinstance(x, core.Var) else x for x in eqn.invars]
        return eqn if operands == eqn.invars else eqn.replace(invars=operands)

    return flat._replace(eqns=list(map(taking, flat.eqns)))


def as_jaxpr(like: Jaxpr, flat: Flat) -> Jaxpr:
    """`like` is the jaxpr that was flattened. The inputs and outputs may since have changed."""
    body = _compat.open_jaxpr(like)[0]
    body = body.replace(
        constvars=list(flat.constants),
        invars=flat.inputs,
        eqns=flat.eqns,
        outvars=flat.outputs,
        debug_info=body.debug_info.with_unknown_names(),
    )
    return _compat.close_jaxpr(body, list(flat.constants.values()))


def needed_part(like: Jaxpr, flat: Flat) -> Jaxpr:
    """`as_jaxpr`, without the equations that the outputs do not need."""
    return as_jaxpr(like, flat._replace(eqns=pick(flat.eqns, needed(flat.eqns, flat.outputs))))


def with_code(like: Jaxpr, flat: Flat) -> Jaxpr:
    """A jaxpr that can stand wherever the one that was flattened does, as it has the same inputs
    and constants. It calls the code, which holds the constants that inlining brought."""
    body, consts = _compat.open_jaxpr(like)
    own = [x for x in body.constvars if x not in flat.constants]  # An open jaxpr has no values.
    inner = as_jaxpr(like, flat._replace(inputs=[*own, *flat.inputs]))
    operands, results = [*own, *body.invars], [core.Var(x.aval) for x in body.outvars]
    params = {"call_jaxpr": inner}
    eqn = core.new_jaxpr_eqn(operands, results, core.closed_call_p, params, body.effects)
    body = body.replace(eqns=[eqn], outvars=results, debug_info=body.debug_info)
    return body if isinstance(like, core.Jaxpr) else _compat.close_jaxpr(body, consts)


def needed(eqns: Sequence[Eqn], outputs: Iterable[core.Atom]) -> list[bool]:
    """For each equation, whether the outputs or a side effect depend on it."""
    used, mask = set(variables(outputs)), []
    for eqn in reversed(eqns):
        mask.append(not used.isdisjoint(eqn.outvars) or _compat.has_effects(eqn))
        if mask[-1]:
            used.update(variables(eqn.invars))
    return mask[::-1]


def makers_and_reads(
    eqns: Sequence[Eqn], outputs: Iterable[core.Atom]
) -> tuple[Mapping[core.Var, Eqn], Mapping[core.Var, int]]:
    """The equation that makes each value, and how often the value is an operand or an output."""
    reads = collections.Counter(variables([*outputs, *(x for eqn in eqns for x in eqn.invars)]))
    return {x: eqn for eqn in eqns for x in eqn.outvars}, reads


def variables(atoms: Iterable[core.Atom]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def total_bytes(atoms: Iterable[core.Atom]) -> int:
    return sum(_compat.nbytes(x.aval) for x in atoms)


def lookup(env: Mapping[core.Var, Array], atoms: Iterable[core.Atom]) -> list[Array]:
    return [x.val if isinstance(x, core.Literal) else env[x] for x in atoms]
