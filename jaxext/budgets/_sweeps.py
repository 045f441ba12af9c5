"""The forward and backward passes of a plan for a chain."""

from collections.abc import Callable, Sequence

import jax
from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._compat import core
from jaxext._jaxprs.barriers import fence, together
from jaxext._jaxprs.effects import quietly
from jaxext._jaxprs.flat import lookup, variables
from jaxext._jaxprs.masks import pick, spread
from jaxext._jaxprs.routine import Cotangents
from jaxext._jaxprs.tracing import is_inexact
from jaxext.budgets._blocks import cheap_to_copy
from jaxext.budgets._chain import Chain, Redo, Run, Steps, walk

Env = dict[core.Var, Array]
#: For each step: its arguments that are temporaries, and what it saved.
Tape = list[tuple[list[Array | None], PyTree]]


class ChainSweeps:
    def __init__(self, chain: Chain, steps: Steps) -> None:
        self.graph, self.blocks, self.steps = chain.graph, chain.blocks, steps

    def _apply(self, run: Run, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
        return self.graph.nodes[self.blocks[run.block].span.start].run(fn, *args)

    def _inputs(self, step: Run | Redo) -> Sequence[core.Atom]:
        if isinstance(step, Run):
            return self.blocks[step.block].inputs
        return self.graph.imports(self._span(step))

    def _span(self, step: Redo) -> range:
        first, last = self.blocks[step.blocks[0]], self.blocks[step.blocks[-1]]
        return range(first.span.start, last.span.stop)

    def _is_temporary(self, atom: core.Atom) -> bool:
        return isinstance(atom, core.Var) and atom in self.graph.made

    def _arguments(self, run: Run, env: Env) -> list[Array]:
        """Keys wait for the block's other operands, or XLA might draw all random bits at once."""
        atoms = self.blocks[run.block].inputs
        args = lookup(env, atoms)
        is_key = [_compat.holds_keys(jax.typeof(x)) for x in args]
        after = pick(args, [self._is_temporary(x) and is_inexact(x.aval) for x in atoms])
        if any(is_key) and after:
            return spread(fence(pick(args, is_key), after, [True] * sum(is_key)), is_key, args)
        return args

    def _advance(self, steps: Steps, env: Env) -> None:
        for run, _ in walk(steps):
            found = self._apply(run, run.option.passes.advance, self._arguments(run, env))
            env.update(zip(self.blocks[run.block].outputs, found, strict=True))

    def _forward(self, steps: Steps, env: Env) -> Tape:
        tape: Tape = []
        for step in steps:
            own = [env[x] if self._is_temporary(x) else None for x in variables(self._inputs(step))]
            if isinstance(step, Redo):
                self._advance(step.steps, env)
                tape.append((own, None))
                # Or XLA may repeat their code in a later derivative, and hold what that reads.
                results = self.graph.exports(self._span(step))
                env.update(zip(results, together(lookup(env, results)), strict=True))
                continue
            found, saved = self._apply(step, step.option.passes.forward, self._arguments(step, env))
            env.update(zip(self.blocks[step.block].outputs, found, strict=True))
            tape.append((own, saved))
        return tape

    def _backward(self, steps: Steps, tape: Tape, given: Env, totals: Env) -> None:
        for step, (own, saved) in reversed(list(zip(steps, tape, strict=True))):
            atoms = self._inputs(step)
            pairs = zip(variables(atoms), own, strict=True)
            inputs = {var: given[var] if x is None else x for var, x in pairs}
            if isinstance(step, Redo):
                self._redo(step, inputs, given, totals)
                continue
            seeds = [totals.pop(var, None) for var in self.blocks[step.block].outputs]
            if any(ct is not None for ct in seeds):
                args = lookup(inputs, atoms)
                found = self._apply(step, step.option.passes.backward, args, saved, seeds)
                # Added first, so that XLA can scatter straight into the total of a tied weight.
                changed = _add(totals, atoms, found)
                # Together, or XLA may put off a weight's gradient, and keep its operands till then.
                finished = together([totals[var] for var in changed])
                totals.update(zip(changed, finished, strict=True))

    def _redo(self, step: Redo, inputs: Env, given: Env, totals: Env) -> None:
        """Run the forward pass of some blocks again, once the cotangents are there, and go back."""
        after = [ct for var, ct in totals.items() if self._is_temporary(var)]
        values, is_temporary = list(inputs.values()), list(map(self._is_temporary, inputs))
        values = fence(values, after, cheap_to_copy(values, is_temporary, after))

        def again(values: Sequence[Array]) -> Tape:
            return self._forward(step.steps, dict(zip(inputs, values, strict=True)))

        tape = quietly(again, values) if self.graph.has_effects else again(values)
        self._backward(step.steps, tape, given | dict(zip(inputs, values, strict=True)), totals)

    def _start(self, args: Sequence[Array]) -> Env:
        return self.graph.constants | dict(zip(self.graph.inputs, args, strict=True))

    def advance(self, args: Sequence[Array]) -> list[Array]:
        self._advance(self.steps, env := self._start(args))
        return self.graph.results(env)

    def forward(self, args: Sequence[Array]) -> tuple[list[Array], Tape]:
        tape = self._forward(self.steps, env := self._start(args))
        return self.graph.results(env), tape

    def backward(self, args: Sequence[Array], saved: Tape, cotangents: Cotangents) -> Cotangents:
        totals: Env = {}
        _add(totals, self.graph.outputs, cotangents)
        self._backward(self.steps, saved, self._start(args), totals)
        return [totals.get(x) if x in self.graph.moving else None for x in self.graph.inputs]


def _add(totals: Env, atoms: Sequence[core.Atom], cotangents: Cotangents) -> list[core.Var]:
    """Returns the variables whose totals changed."""
    changed = []
    for atom, ct in zip(atoms, cotangents, strict=True):
        if ct is not None and isinstance(atom, core.Var):
            totals[atom] = totals[atom] + ct if atom in totals else ct
            changed.append(atom)
    return list(dict.fromkeys(changed))
