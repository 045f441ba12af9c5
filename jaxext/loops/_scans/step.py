"""One step of a loop, split into what runs forward and what runs backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core as jex
from jaxtyping import Array

from jaxext._compat import Jaxpr, PyTreeDef, ad, ad_util, pe, transpose
from jaxext._jaxprs.barriers import together
from jaxext._jaxprs.effects import as_rerun, for_derivatives
from jaxext._jaxprs.masks import Mask, either, fixed_point, pick, spread
from jaxext._jaxprs.saving import EVERYTHING, NOTHING
from jaxext._jaxprs.tracing import body_of, call, is_on_host, prune, trace, trace_with, with_body
from jaxext.loops._scans.loop import Loop
from jaxext.loops._storage.buffers import move


class Pullback(NamedTuple):
    """The backward pass of a step, for one choice of outputs that have a cotangent."""

    jaxpr: Jaxpr  # (*invariants, *inputs read, *internals, *cotangents) -> cotangents
    gives: list[bool]  # The inputs of the step whose cotangents it returns.
    takes: list[bool]  # The outputs of the step whose cotangents it takes.


class SplitStep:
    """The step of `loop`, linearised in the inputs `wrt`, keeping the values that `saves` allows.

    The backward pass of a step needs three kinds of value: *invariants*, which are the same at
    every step, those inputs of the step that `reads` marks, and *internals*, which `forward`
    returns after the step's outputs.
    """

    def __init__(self, loop: Loop, wrt: Mask, saves: Callable) -> None:
        self.loop = loop
        self.wrt, self._varies = loop.perturbed(wrt)
        self._recomputes = saves is NOTHING
        self._pullbacks: dict[tuple[bool, ...], Pullback] = {}
        step = functools.partial(call, loop.step)
        if saves in (NOTHING, EVERYTHING):
            whole, self._linear = self._linearize(step)
        else:
            whole, self._linear = self._linearize_saving(saves)

        self.num_outputs = len(loop.step.out_avals)
        outputs = [True] * self.num_outputs
        residuals = body_of(whole).outvars[self.num_outputs :]
        none = [False] * len(residuals)
        self._invariant = self._internal = none
        if self._recomputes:
            wanted = [False] * self.num_outputs + [True] * len(residuals)
            self._recompute, self.reads = prune(as_rerun(whole), wanted)
        else:
            inputs = {id(var): i for i, var in enumerate(body_of(whole).invars)}
            self._sources = [inputs.get(id(var)) for var in residuals]
            self.reads = [i in self._sources for i in range(len(inputs))]
            self._find_invariants(whole)
        self.invariants = pick((var.aval for var in residuals), self._invariant)
        self.internals = pick((var.aval for var in residuals), self._internal)
        self.forward, _ = prune(whole, outputs + self._internal, keep_inputs=True)
        # This is not `loop.step`: a custom derivative rule has its own forward computation.
        self.advance, _ = prune(whole, outputs + none, keep_inputs=True)

    def _linearize(self, step: Callable[..., list[Array]]) -> tuple[Jaxpr, Jaxpr]:
        """`inputs -> (*outputs, *residuals)` and `(*residuals, *tangents) -> tangents`."""

        def whole(*inputs: Array) -> tuple[list[Array], tuple[PyTreeDef, list[int]]]:
            def varying(*chosen: Array) -> tuple[list[Array], list[Array]]:
                outputs = step(*spread(chosen, self.wrt, inputs))
                return pick(outputs, self._varies), outputs

            _, linear, outputs = jax.linearize(varying, *pick(inputs, self.wrt), has_aux=True)
            leaves, treedef = jax.tree.flatten(linear)
            residuals = {id(leaf): leaf for leaf in leaves}  # Each is kept once.
            places = [list(residuals).index(id(leaf)) for leaf in leaves]
            return [*outputs, *residuals.values()], (treedef, places)

        def linear(*args: Array) -> list[Array]:
            return treedef.unflatten([args[i] for i in places])(*args[len(residuals) :])

        avals = self.loop.step.in_avals
        jaxpr, (treedef, places) = trace_with(whole, avals)
        residuals = jaxpr.out_avals[len(self._varies) :]
        tangents = [aval.to_tangent_aval() for aval in pick(avals, self.wrt)]
        return jaxpr, trace(linear, residuals + tangents)

    def _linearize_saving(self, saves: Callable) -> tuple[Jaxpr, Jaxpr]:
        """`jax.checkpoint` would repeat the step's effects, so they run beside it."""
        step, prevent_cse = self.loop.step, self.loop.policy.prevent_cse
        quiet = for_derivatives(step)
        run = jax.checkpoint(functools.partial(call, quiet), policy=saves, prevent_cse=prevent_cse)
        whole, linear = self._linearize(run)
        if quiet is step:
            return whole, linear
        first, _ = self._linearize(functools.partial(call, step))
        first, _ = prune(first, [False] * len(first.out_avals), keep_inputs=True)
        return trace(lambda *args: call(first, *args) + call(whole, *args), step.in_avals), linear

    def _find_invariants(self, whole: Jaxpr) -> None:
        changing = [i >= self.loop.num_consts for i in range(len(whole.in_avals))]
        known, _, changes, _ = pe.partial_eval_jaxpr_nounits(whole, changing, False)
        computed = [source is None for source in self._sources]
        varying = changes[self.num_outputs :]
        self._internal = [a and b for a, b in zip(computed, varying, strict=True)]
        self._invariant = [a and not b for a, b in zip(computed, self._internal, strict=True)]
        wanted = pick([False] * self.num_outputs + self._invariant, [not c for c in changes])
        wanted += [False] * (len(known.out_avals) - len(wanted))
        self._hoisted, _ = prune(as_rerun(known), wanted, keep_inputs=True)

    def compute_invariants(self, consts: Sequence[Array]) -> list[Array]:
        return call(self._hoisted, *consts) if self.invariants else []

    @functools.cached_property
    def needed(self) -> list[bool]:
        """The carries that a backward pass depends on. A running total is not one of them."""
        loop, forward = self.loop, as_rerun(self.forward)
        others = [False] * (self.num_outputs - loop.num_carry) + [True] * len(self.internals)
        read = loop.inputs(self.reads)[1]
        return fixed_point(lambda carry: loop.inputs(prune(forward, carry + others)[1])[1], read)

    @functools.cached_property
    def rerun(self) -> Jaxpr:
        """`inputs -> carry`."""
        carry = [i < self.loop.num_carry for i in range(self.num_outputs)]
        return prune(as_rerun(self.advance), carry, keep_inputs=True)[0]

    @functools.cached_property
    def replay(self) -> Jaxpr:
        """`(*inputs, *internals) -> carry`, which skips the work that the internals stand for."""
        jaxpr = body_of(self.forward)
        producers = {id(var): eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        given: dict[int, Any] = {}
        binders = []
        for var in jaxpr.outvars[self.num_outputs :]:
            producer = producers[id(var)]
            if is_on_host(var.aval) and producer.primitive.name == "device_put":
                var = producer.invars[[*map(id, producer.outvars)].index(id(var))]
            if id(var) in given or id(var) not in producers:
                var = jex.Var(var.aval)
            binders.append(given.setdefault(id(var), var))
        eqns = [
            eqn.replace(outvars=[jex.Var(v.aval) if id(v) in given else v for v in eqn.outvars])
            for eqn in jaxpr.eqns
        ]
        opened = jaxpr.replace(invars=[*jaxpr.invars, *binders], eqns=eqns)
        carry = [i < self.loop.num_carry for i in range(len(jaxpr.outvars))]
        pruned, _ = prune(as_rerun(with_body(self.forward, opened)), carry, keep_inputs=True)

        def run(*args: Array) -> list[Array]:
            count, avals = len(jaxpr.invars), (var.aval for var in binders)
            return call(pruned, *args[:count], *map(move, args[count:], avals))

        return trace(run, [*self.forward.in_avals, *self.internals])

    def _residuals(self, values: Sequence[Array]) -> list[Array]:
        """What the linear step needs, from `(*invariants, *inputs read, *internals)`."""
        if self._recomputes:
            if self.loop.policy.prevent_cse:
                values = together(values)
            return call(self._recompute, *values)
        first, second = len(self.invariants), len(values) - len(self.internals)
        inputs = spread(values[first:second], self.reads)
        residuals = [None if source is None else inputs[source] for source in self._sources]
        residuals = spread(values[:first], self._invariant, residuals)
        return spread(values[second:], self._internal, residuals)

    def pullback(self, given: Mask | None = None) -> Pullback:
        """The backward step, when the outputs `given` (by default, all) have cotangents.

        A cotangent that is known to be zero is never computed, so that an unused output with an
        infinite derivative cannot turn the gradient into NaN.
        """
        key = tuple(self._varies if given is None else map(min, given, self._varies))
        if key not in self._pullbacks:
            carry, ys = self.loop.outputs(key)
            while True:
                pullback = self._transpose([*carry, *ys])
                reached = self.loop.inputs(pullback.gives)[1]
                if reached == carry:
                    break
                carry = reached
            self._pullbacks[key] = pullback
        return self._pullbacks[key]

    def _transpose(self, takes: list[bool]) -> Pullback:
        loop, linear = self.loop, self._linear
        needed = [*self.invariants, *pick(loop.step.in_avals, self.reads), *self.internals]

        def backward(*args: Array) -> tuple[list[Array], list[bool]]:
            residuals = self._residuals(args[: len(needed)])
            zeros = [ad_util.Zero(aval.to_ct_aval()) for aval in loop.step.out_avals]
            seeds = pick(spread(args[len(needed) :], takes, zeros), self._varies)
            results = spread(transpose(linear, residuals, seeds), self.wrt)
            nonzero = [ct is not None and not isinstance(ct, ad_util.Zero) for ct in results]
            # A carry that takes a cotangent must hand one on to the step before.
            carried = [False] * loop.num_consts + loop.outputs(takes)[0] + [False] * len(loop.dims)
            gives = either(nonzero, carried)
            return list(map(ad.instantiate_zeros, pick(results, gives))), gives

        seeds = [aval.to_ct_aval() for aval in pick(loop.step.out_avals, takes)]
        return Pullback(*trace_with(backward, needed + seeds), takes)
