"""A function as one list of operations, with what reverse mode would keep of each."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import ad_checkpoint
from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, Params, core
from jaxext._compiler.ir.source import source_line
from jaxext._jaxprs.calls import PLAIN_CALLS, callee, is_library_call
from jaxext._jaxprs.costs import device_bytes, work_of
from jaxext._jaxprs.effects import may_have_effects
from jaxext._jaxprs.flat import flatten, lookup, needed, variables
from jaxext._jaxprs.masks import Mask, pick
from jaxext._jaxprs.tracing import trace
from jaxext.budgets._residuals import Kept, Needs, needs_of, sources_of
from jaxext.loops.interface import Guarded, WhileRoutine

#: Of an argument these cost no memory, as XLA reads through them.
_VIEWS = ("broadcast_in_dim", "iota", "name", "reshape", "squeeze", "stop_gradient", "transpose")
#: A function of JAX's counts as one operation, unless it holds one of these.
_HEAVY = ("conv_general_dilated", "dot_general", "fused")


@dataclasses.dataclass(eq=False)
class Node:
    """`fused` has the parameters of the `jx.fuse` that the operation came from.

    Operations of one `kind` differ only in their operands, whose types and derivatives agree.
    """

    eqn: Eqn
    kind: int
    fused: Params | None
    needs: Needs

    @functools.cached_property
    def work(self) -> float:
        return work_of([self.eqn])

    @functools.cached_property
    def operands(self) -> list[core.Var]:
        return variables(self.eqn.invars)

    def _at(self, held: Kept) -> list[core.Var]:
        atoms = [*self.eqn.invars, *self.eqn.outvars]
        return variables(atoms[k] for k in held.positions)

    @functools.cached_property
    def residuals(self) -> list[core.Var]:
        return self._at(self.needs.residuals)

    @functools.cached_property
    def held(self) -> list[core.Var]:
        return self._at(self.needs.held)

    @functools.cached_property
    def reads_itself(self) -> bool:
        """Whether its derivative takes something that it computes."""
        positions, inner_bytes = self.needs.residuals
        return inner_bytes > 0 or any(k >= len(self.eqn.invars) for k in positions)

    @property
    def is_loop(self) -> bool:
        """Whether it is a loop that the gradient goes through."""
        return _is_loop(self.eqn) and any(self.needs.varies)

    def run(self, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """Code that stands for this operation and its neighbours. It is fused if they were."""
        if self.fused is None:
            return fn(*args)
        from jaxext.fusion._primitive import call_fused

        return call_fused(fn, args, self.fused["name"], self.fused["backend"])

    @property
    def line(self) -> str:
        return source_line(self.eqn.source_info.traceback, within_ops=False)


def _is_loop(eqn: Eqn) -> bool:
    if eqn.primitive.name == "scan":
        return eqn.params["length"] > 1
    return isinstance(eqn.params.get("routine"), WhileRoutine)


@_compat.weakref_lru_cache
def has_loops(jaxpr: Jaxpr) -> bool:
    return any(map(_is_loop, _compat.equations(jaxpr)))


def _key(eqn: Eqn, moving: Mask) -> Hashable:
    params = tuple((k, x if isinstance(x, Hashable) else id(x)) for k, x in eqn.params.items())
    return eqn.primitive, params, eqn.ctx, tuple(x.aval for x in eqn.invars), tuple(moving)


def _stays_fused(eqn: Eqn) -> bool:
    """Whether it is fused code whose parts are fused again, after it has been split into blocks."""
    return eqn.primitive.name == "fused" and has_loops(eqn.params["jaxpr"])


def _inner(eqn: Eqn) -> Jaxpr | None:
    """The jaxpr of a call that may be split into blocks."""
    if isinstance(routine := eqn.params.get("routine"), Guarded):
        return routine.guarded(eqn.params["jaxpr"])
    if eqn.primitive.name == "fused":
        from jaxext.fusion._lowering import summary

        jaxpr = eqn.params["jaxpr"]
        # Its kernels avoid temporaries that its parts would need.
        return (
            jaxpr if _stays_fused(eqn) or not summary(_compat.lowered(jaxpr)).has_regions else None
        )
    jaxpr = callee(eqn, PLAIN_CALLS)
    if jaxpr is None or not _compat.is_plain_call(eqn):
        return None
    is_heavy = any(x.primitive.name in _HEAVY for x in _compat.equations(jaxpr))
    return jaxpr if is_heavy or not is_library_call(eqn) else None


class FunctionGraph:
    """A function of `inputs`, to be differentiated in those that `wrt` chooses.

    Attributes:
        moving: The variables that have a derivative.
        sizes: The temporary bytes of each variable that an operation makes.
        made: The position of that operation.
        last: The position of the last use of a variable. For an output, that is past the end.
    """

    def __init__(self, jaxpr: Jaxpr, wrt: Mask) -> None:
        self.has_effects = may_have_effects(jaxpr)
        self.inputs, self.constants, eqns, callers, self.outputs = flatten(jaxpr, _inner)
        self.moving, self.nodes = set(pick(self.inputs, wrt)), list[Node]()
        self.sizes: dict[core.Var, int] = {}
        known: dict[Hashable, tuple[int, Needs]] = {}
        for eqn, calls in pick(zip(eqns, callers, strict=True), needed(eqns, self.outputs)):
            fused = next((call.params for call in calls if _stays_fused(call)), None)
            moving = [isinstance(x, core.Var) and x in self.moving for x in eqn.invars]
            try:
                found = known.get(key := _key(eqn, moving))
            except TypeError:  # A parameter holds something that has no hash.
                found, key = None, id(eqn)
            kind, needs = known[key] = found or (len(known), needs_of(eqn, moving, _is_loop(eqn)))
            self.nodes.append(node := Node(eqn, kind, fused, needs))
            self.moving.update(pick(eqn.outvars, needs.varies))
            most = self.bytes_of(node.operands) if eqn.primitive.name in _VIEWS else 2**63
            self.sizes |= {x: min(device_bytes([x.aval]), most) for x in eqn.outvars}
        self.made = {x: k for k, node in enumerate(self.nodes) for x in node.eqn.outvars}
        self.last = {x: k for k, node in enumerate(self.nodes) for x in node.operands}
        self.last |= dict.fromkeys(variables(self.outputs), len(self.nodes))

    @property
    def has_gradient(self) -> bool:
        return not self.moving.isdisjoint(variables(self.outputs))

    def bytes_of(self, values: Iterable[core.Var]) -> int:
        return sum(self.sizes.get(x, 0) for x in set(values))

    def held(self, span: range) -> set[core.Var]:
        """The values that XLA holds for the derivatives of some operations."""
        nodes = self.nodes[span.start : span.stop]
        whole = {x for node in nodes if not node.needs.is_fusing for x in node.held}
        stored = whole.union(self.exports(span))
        read, eqns = (x for node in nodes for x in node.held), (node.eqn for node in nodes)
        return sources_of(read, eqns, stored, lambda x: self.sizes.get(x, 0))

    def imports(self, span: range) -> list[core.Var]:
        """What some operations take from earlier."""
        used = (x for k in span for x in self.nodes[k].operands)
        return list(dict.fromkeys(x for x in used if self.made.get(x, -1) < span.start))

    def exports(self, span: range) -> list[core.Var]:
        """What they make for later."""
        made = (x for k in span for x in self.nodes[k].eqn.outvars)
        return [x for x in made if self.last.get(x, 0) >= span.stop]

    def form(self, span: range) -> Hashable:
        """It is equal for two spans if they are the same function of their imports."""
        nodes = self.nodes[span.start : span.stop]
        made = (x for node in nodes for x in node.eqn.outvars)
        numbers = {x: k for k, x in enumerate((*self.imports(span), *made))}

        def name(x: core.Atom) -> int | bytes:
            return numbers[x] if isinstance(x, core.Var) else np.asarray(x.val).tobytes()

        operations = tuple((node.kind, *map(name, node.eqn.invars)) for node in nodes)
        return operations, tuple(map(name, self.exports(span)))

    def results(self, env: Mapping[core.Var, Array]) -> list[Array]:
        pairs = zip(self.outputs, lookup(env, self.outputs), strict=True)
        return [jnp.asarray(x) if isinstance(atom, core.Literal) else x for atom, x in pairs]

    def jaxpr(
        self,
        span: range,
        inputs: Sequence[core.Var],
        outputs: Sequence[core.Atom],
        names: Mapping[core.Var, str],
    ) -> Jaxpr:
        """Some operations as a function, with `checkpoint_name` on the values that have `names`."""

        def run(*args: Array) -> list[Array]:
            env = self.constants | dict(zip(inputs, args, strict=True))
            for eqn in (self.nodes[k].eqn for k in span):
                results = _compat.bind_again(eqn, lookup(env, eqn.invars), eqn.params)
                for var, x in zip(eqn.outvars, results, strict=True):
                    env[var] = ad_checkpoint.checkpoint_name(x, names[var]) if var in names else x
            return lookup(env, outputs)

        return trace(run, [x.aval for x in inputs])
