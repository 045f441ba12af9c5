"""What planning and compiling make of a jaxpr, in a form that the disk cache can hold.

A recipe numbers its values in order: the inputs, the constants, and the results of each step. It
becomes a jaxpr again with no tracing, so the equations that XLA keeps cost what they do in `jit`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._compat import Aval, Eqn, Jaxpr, LoweringContext, core, mlir
from jaxext._compiler.backends import cpu
from jaxext._compiler.backends.cpu.cache import storable
from jaxext._compiler.frontend import keys
from jaxext._compiler.ir.nodes import KernelIR
from jaxext._compiler.ir.primitive import raw
from jaxext.fusion._checks import Raiser, checked
from jaxext.kernels._call import call as call_kernel

Operand = int | core.Literal


@storable
@dataclasses.dataclass(eq=False)
class KeptStep:
    """An equation that XLA keeps. `bodies` numbers those of its jaxprs that have regions."""

    operands: list[Operand]
    eqn: Eqn
    bodies: list[int]


@storable
@dataclasses.dataclass(eq=False)
class RegionStep:
    """A region. Its buffers have numbers of their own, which start with those of its operands.

    Attributes:
        starts: Each table that starts as an operand, with that operand.
        kernels: Each with the buffers that it takes and gives. Only `cpu` compiles them ahead.
        checks: For each `Check` of the region, its two buffers and its `fail`.
        outputs: The buffer of each result.
    """

    operands: list[Operand]
    avals: list[Aval]
    starts: list[tuple[int, int]]
    kernels: list[tuple[cpu.NativeKernel | KernelIR, list[int], list[int]]]
    checks: list[list[tuple[int, int, Raiser]]]
    outputs: list[int]


@storable
@dataclasses.dataclass(eq=False)
class Recipe:
    constants: list[core.Literal]
    steps: list[KeptStep | RegionStep]
    outputs: list[Operand]


def _run(step: RegionStep, *args: Array) -> list[Array]:
    arrays = dict(enumerate(map(raw, args)))
    arrays |= {table: arrays[start] for table, start in step.starts}
    with jax.enable_x64():  # A sum may be wider than the types that the user has.
        for kernel, inputs, outputs in step.kernels:
            given = [arrays[k] for k in inputs]
            if isinstance(kernel, KernelIR):
                found = call_kernel(kernel, dict(zip(kernel.inputs, given, strict=True))).values()
            else:
                found = cpu.call(kernel, given)
            arrays.update(zip(outputs, found, strict=True))
        dtypes = (keys.raw_type(aval).dtype for aval in step.avals)
        results = [arrays[k].astype(t) for k, t in zip(step.outputs, dtypes, strict=True)]
    if step.checks:
        results = checked(step.checks, arrays, results)
    pairs = zip(results, map(_compat.key_impl, step.avals), strict=True)
    return [jax.random.wrap_key_data(x, impl=impl) if impl else x for x, impl in pairs]


def _lower_region(ctx: LoweringContext, *args: object, step: RegionStep) -> PyTree:
    return _compat.lower_whole(functools.partial(_run, step), ctx, *args)


#: It exists only while fused code is lowered, so no transformation meets it.
_region_p = core.Primitive("region")
_region_p.multiple_results = True
_region_p.def_abstract_eval(lambda *avals, step: step.avals)
mlir.register_lowering(_region_p, _lower_region)


def follow(recipe: Recipe, jaxpr: Jaxpr, mark: Callable[[Eqn, list[int]], Eqn]) -> Jaxpr:
    """The jaxpr with its regions. `mark` gives what runs an equation with `bodies`."""
    body = _compat.open_jaxpr(jaxpr)[0]
    constvars = [core.Var(x.aval) for x in recipe.constants]
    values, eqns, effects = [*body.invars, *constvars], [], set(body.effects)

    def read(operands: Sequence[Operand]) -> list[core.Atom]:
        return [values[x] if isinstance(x, int) else x for x in operands]

    for step in recipe.steps:
        if isinstance(step, RegionStep):
            results = list(map(core.Var, step.avals))
            eqn = core.new_jaxpr_eqn(read(step.operands), results, _region_p, {"step": step}, set())
        else:
            results = [core.Var(x.aval) for x in step.eqn.outvars]
            eqn = mark(step.eqn, step.bodies) if step.bodies else step.eqn
            eqn = eqn.replace(read(step.operands), results)
            effects.update(eqn.effects)  # A call that was inlined may have hidden its own refs.
        eqns.append(eqn)
        values += results
    body = body.replace(
        constvars=constvars, eqns=eqns, outvars=read(recipe.outputs), effects=effects
    )
    return _compat.close_jaxpr(body, [x.val for x in recipe.constants])
