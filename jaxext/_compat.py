"""The only importer of `jax._src`, and the home of every difference between JAX versions."""

import contextlib
import ctypes
import functools
import inspect
import itertools
import math
import re
import sys
import types
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import jax
import numpy as np
from jaxtyping import Array

_SUPPORTED = "jaxext supports jax 0.10.2 to 0.12.x"
_ADVICE = "Upgrade jaxext, or install a supported JAX with `pip install 'jax>=0.10.2,<0.13'`."

_VERSION = tuple(map(int, re.findall(r"\d+", jax.__version__)[:3]))

if not (0, 10, 2) <= _VERSION < (0, 13):
    warnings.warn(f"{_SUPPORTED}, but this is jax {jax.__version__}. {_ADVICE}", stacklevel=2)


def _lacks(what: object) -> str:
    return f"{_SUPPORTED}, and jax {jax.__version__} lacks a part that it needs: {what}. {_ADVICE}"


@contextlib.contextmanager
def _internals() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(_lacks(error)) from error


def _explained(module: types.ModuleType) -> types.ModuleType:
    """A stand-in for a module of JAX's, which says what to do about a missing name."""

    def lookup(name: str) -> object:
        if not hasattr(module, name):
            raise AttributeError(_lacks(f"`{module.__name__}.{name}`"))
        return getattr(module, name)

    copy = types.ModuleType(module.__name__)
    vars(copy).update(vars(module), __getattr__=lookup)
    return copy


with _internals():
    import jax._src.mesh as mesh_lib
    import jax._src.pretty_printer as pp
    from jax._src import ad_util, config, core, dispatch, effects, sharding_impls, source_info_util
    from jax._src.ad_checkpoint import name_p
    from jax._src.debugging import debug_effect
    from jax._src.interpreters import ad, batching, mlir, partial_eval as pe, remat
    from jax._src.lax.linalg import geqp3, geqrf
    from jax._src.state import discharge
    from jax._src.state.indexing import NDIndexer, Slice  # pyright: ignore
    from jax._src.state.types import (
        AbstractRef,
        AccumEffect,
        ReadEffect,
        ReshapeTransform,
        TransformedRef,
        TransposeTransform,
        WriteEffect,
    )
    from jax._src.util import cache, weakref_cache_key_types, weakref_lru_cache
    from jaxlib._jax import ArrayImpl, Device, Traceback
    from jaxlib._jax.pytree import PyTreeDef

if not TYPE_CHECKING:
    ad, ad_util, batching, config = map(_explained, (ad, ad_util, batching, config))
    core, discharge, dispatch, effects = map(_explained, (core, discharge, dispatch, effects))
    mesh_lib, mlir, pe, pp = map(_explained, (mesh_lib, mlir, pe, pp))
    remat, source_info_util = map(_explained, (remat, source_info_util))

#: The parameters of a primitive. Only its own rules know their types.
Params = Mapping[str, Any]
#: The generator behind a PRNG key. Its class is in no one place in all versions.
KeyImpl = Any
Eqn = core.JaxprEqn
#: A jaxpr, with or without the values of its constants. In jax 0.10 those are two classes.
Jaxpr = core.Jaxpr
#: The type of an array or of a ref.
Aval = core.ShapedArray | AbstractRef | core.AbstractValue
#: A ref, or a view of one.
RefLike = jax.Ref | TransformedRef
AxisData = batching.AxisData
LoweringContext = mlir.LoweringRuleContext
#: A whole program, as an MLIR module.
Lowered = mlir.LoweringResult
#: `jax.tree.flatten`, without the Python frames around it.
flatten = jax.tree_util.default_registry.flatten


def register_discharge(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Register `rule(*args, **params)`, which takes no context on any version."""
    skip = 1 if hasattr(discharge, "DischargeContext") else 2
    discharge.register_discharge_rule(primitive)(lambda *args, **kw: rule(*args[skip:], **kw))


def register_dce(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Register `rule(used_outputs, live_inputs, eqn)`. An older JAX takes every ref as live."""

    def all_live(used: list[bool], eqn: Eqn) -> Any:
        return rule(used, [True] * len(eqn.invars), eqn)

    takes_live = "live_inputs" in inspect.signature(pe.dce_jaxpr).parameters
    pe.dce_rules[primitive] = rule if takes_live else cast(Any, all_live)


def register_linearization(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Register `rule(*primals, **params)`, which returns the output, which of its tangents may be
    nonzero, the residuals, and `linear(residuals, *tangents)`."""
    structured = "structured_residuals" in ad.LinearizeTrace.__annotations__

    def linearize(is_vjp: bool, nonzeros: Sequence[bool], *primals: Any, **params: Any) -> Any:
        out, moving, residuals, linear = rule(*primals, **params)
        if not structured:
            return out, moving, residuals, linear
        return out, moving, residuals, None, lambda saved, _, *tangents: linear(saved, *tangents)

    ad.primitive_linearizations[primitive] = linearize


def register_remat3(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Register `rule(*args, **params)` for `jax_remat3`. It returns the output, what to save, and
    `again(saved, *args)`, which stands for the primitive when the backward pass recomputes."""
    has_residuals = "res" in remat.RematTrace.process_primitive.__code__.co_varnames

    def split(context: object, /, *args: Any, **params: Any) -> Any:
        out, saved, again = rule(*args, **params)
        if has_residuals:
            return out, saved, again
        return out, lambda *args: again(saved, *args)

    remat.rules[primitive] = split


def override_rules(primitive: core.Primitive, is_on: Callable[[], bool], **rules: Callable) -> None:
    """Put `rule(jax_rule, *args, **params)` in front of JAX's own rule, for as long as `is_on()`.

    This is the one place where jaxext changes an entry of JAX's tables. JAX has no other hook for
    a `grad` or a `vmap` that the user's code applies to one of JAX's own primitives.
    """
    tables: dict[str, Any] = {
        "batch": batching.fancy_primitive_batchers,
        "jvp": ad.primitive_jvps,
        "partial_eval": pe.custom_partial_eval_rules,
        "transpose": ad.primitive_transposes,
    }

    def choose(rule: Callable, jax_rule: Callable, /, *args: object, **params: object) -> object:
        return rule(jax_rule, *args, **params) if is_on() else jax_rule(*args, **params)

    for name, rule in rules.items():
        tables[name][primitive] = functools.partial(choose, rule, tables[name][primitive])


def intercept_cpu_programs(rule: Callable[[Callable[[Jaxpr], Lowered], Jaxpr], Lowered]) -> None:
    """Have `rule(lower, jaxpr)` lower each whole program that is to run on CPUs alone.

    JAX has no hook for that, so this wraps the function that all its ways of compiling call.
    """
    module = vars(sys.modules[mlir.__name__])
    original = module["lower_jaxpr_to_module"]

    @functools.wraps(original)
    def lower(module_name: str, jaxpr: Jaxpr, **options: Any) -> Lowered:
        is_whole = isinstance(options["axis_context"], sharding_impls.ShardingContext)
        is_run = is_whole and not options["lowering_parameters"].for_export
        if not is_run or tuple(options["platforms"]) != ("cpu",):
            return original(module_name, jaxpr, **options)
        return rule(functools.partial(original, module_name, **options), jaxpr)

    module["lower_jaxpr_to_module"] = lower


def scan_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """The numbers of constants and of carries of a `scan` equation."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carries, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carries)


def is_jaxpr(x: object) -> TypeGuard[Jaxpr]:
    """Whether it is a jaxpr, open or closed."""
    return type(x).__name__ in ("Jaxpr", "ClosedJaxpr")


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr and the values of its `constvars`, whether or not it is closed."""
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr, getattr(jaxpr, "consts", ())


def close_jaxpr(jaxpr: Jaxpr, consts: Sequence[Array] = ()) -> Jaxpr:
    """A jaxpr that can be called, with these values for its `constvars`."""
    if hasattr(jaxpr, "with_consts"):
        return jaxpr.with_consts(consts) if consts else jaxpr
    return core.ClosedJaxpr(jaxpr, consts)  # pyright: ignore[reportAttributeAccessIssue]


def _with_equations(jaxpr: Jaxpr, eqns: list[Eqn]) -> Jaxpr:
    """A jaxpr with other equations. It notes if they make refs, or are high-level."""
    local, updated = core.internal_mutable_array_effect, []
    for eqn in eqns:
        inside = any(local in inner.effects for inner in core.jaxprs_in_params(eqn.params))
        updated.append(eqn.replace(effects={*eqn.effects, local}) if inside else eqn)
    effects = {*jaxpr.effects, *(local for eqn in updated if local in eqn.effects)}
    high = (e.primitive.is_high(*(x.aval for x in e.invars), **e.params) for e in updated)
    return jaxpr.replace(eqns=updated, effects=effects, is_high=jaxpr.is_high or any(high))


def map_equations(
    jaxpr: Jaxpr, fn: Callable[[Eqn], Eqn], enters: Callable[[Eqn], bool] = lambda eqn: True
) -> Jaxpr:
    """The jaxpr with `fn` applied to each equation, and first to those in any that it `enters`."""
    done: dict[int, Any] = {}

    def visit(x: Any) -> Any:
        if type(x) is tuple:
            found = tuple(map(visit, x))
            return x if all(a is b for a, b in zip(x, found, strict=True)) else found
        if not is_jaxpr(x):
            return x
        if id(x) not in done:
            inner, consts = open_jaxpr(x)
            eqns = []
            for eqn in inner.eqns:
                params = eqn.params if enters(eqn) else {}
                changed = {k: new for k, v in params.items() if (new := visit(v)) is not v}
                eqns.append(fn(eqn.replace(params=eqn.params | changed) if changed else eqn))
            done[id(x)] = x
            if any(a is not b for a, b in zip(eqns, inner.eqns, strict=True)):
                new = _with_equations(inner, eqns)
                done[id(x)] = new if inner is x else close_jaxpr(new, consts)
        return done[id(x)]

    return visit(jaxpr)


class _Sealed:
    def __init__(self, eqn: Eqn) -> None:
        self.eqn = eqn


_sealed_p = core.Primitive("sealed")
_sealed_p.multiple_results = True
_sealed_p.def_abstract_eval(lambda *avals, held: [var.aval for var in held.eqn.outvars])


def makes_refs(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, core.InternalMutableArrayEffect) for effect in jaxpr.effects)


def without_local_refs(closed: Jaxpr) -> Jaxpr:
    """The same function, with arrays for the refs that it makes.

    Discharging drops custom derivative rules, so their calls are sealed off meanwhile.
    """
    if not makes_refs(closed):
        return closed

    def seal(eqn: Eqn) -> Eqn:
        is_custom = eqn.primitive.name.startswith(("custom_", "call_hi_primitive"))
        if not is_custom or any(isinstance(x.aval, AbstractRef) for x in eqn.invars):
            return eqn
        if not eqn.effects <= {core.internal_mutable_array_effect}:
            return eqn
        return eqn.replace(primitive=_sealed_p, params={"held": _Sealed(eqn)}, effects=set())

    def unseal(eqn: Eqn) -> Eqn:
        if eqn.primitive is not _sealed_p:
            return eqn
        return eqn.params["held"].eqn.replace(invars=eqn.invars, outvars=eqn.outvars)

    sealed = map_equations(closed, seal)
    return map_equations(
        discharge.discharge_state(sealed, should_discharge=False, lower=False), unseal
    )


def transpose(closed: Jaxpr, args: Sequence[Array | None], cotangents: Sequence[object]) -> list:
    """The cotangents of the arguments that are `None` or missing, in which a jaxpr is linear."""
    jaxpr, consts = open_jaxpr(closed)
    pairs = itertools.zip_longest(jaxpr.invars, args)
    given = [ad.ValAccum(var.aval.to_ct_aval()) if x is None else x for var, x in pairs]
    ad.backward_pass3(jaxpr, False, consts, given, cotangents)
    return [x.freeze() for x in given if isinstance(x, ad.ValAccum)]


def marked_name(eqn: Eqn) -> str | None:
    """The name that an equation gives to a value, if `checkpoint_name` made it."""
    if eqn.primitive.name == "name":
        return eqn.params["name"]
    high = eqn.params.get("_prim")
    return getattr(high, "name", None) if type(high).__name__.startswith("CheckpointName") else None


def inner_jaxprs(eqn: Eqn) -> Iterator[Jaxpr]:
    """The jaxprs in an equation's parameters, those of a high-level primitive too."""
    yield from core.jaxprs_in_params(eqn.params)
    if "_prim" in eqn.params:
        params = eqn.params["_prim"].params
        yield from core.jaxprs_in_params({k: getattr(v, "jaxpr", v) for k, v in params.items()})


def register_expansion(primitive: core.Primitive, inner: Callable[..., Jaxpr]) -> None:
    """Let a primitive hold JAX's high-level primitives in the jaxpr `inner(**params)`.

    JAX removes those once all transformations are done, and the primitive then becomes its jaxpr.
    """
    vars(primitive).update(
        is_high=lambda *avals, **params: inner(**params).is_high,
        to_lojax=lambda *args, **params: core.jaxpr_as_fun(inner(**params))(*args),
    )


def register_checks(
    primitive: core.Primitive, again: Callable[..., Sequence[Array] | None] | None = None
) -> None:
    """Let `checkify` see into a call of a `jaxpr`.

    That inlines it, and so loses the primitive's derivative rules. To keep them, `again(*args,
    **params)` gives the results in a way that repeats no effect, or None if there is no need.
    """
    with _internals():
        from jax._src import checkify

    def checked(*args: Any, **params: Any) -> object:
        n, jaxpr = int(hasattr(checkify, "CheckifyContext")), params["jaxpr"]
        error, enabled, *operands = args[n:]
        has_checks = any(eqn.primitive is checkify.check_p for eqn in equations(jaxpr))
        if again and not has_checks and enabled <= checkify.user_checks:
            return error, primitive.bind(*operands, **params)
        results = again(*operands, **params) if again else None
        if results is not None:
            operands = jax.lax.stop_gradient(operands)
        error, found = checkify.checkify_jaxpr(*args[:n], *(jaxpr, enabled, error, *operands))
        return error, found if results is None else results

    checkify.error_checks[primitive] = checked


def register_call(primitive: core.Primitive, bind: Callable[..., Sequence[Array]]) -> None:
    """Let `checkpoint`, `checkify` and high-level primitives see into a call of a `jaxpr`.

    `bind(jaxpr, args, **other_params)` applies it.
    """
    register_checks(primitive)
    split = pe.closed_call_partial_eval_custom_rule
    rule: Any = functools.partial(split, "jaxpr", lambda *args: args[-2:])
    pe.partial_eval_jaxpr_custom_rules[primitive] = rule
    vars(primitive).update(
        is_high=lambda *avals, jaxpr, **_: jaxpr.is_high,
        to_lojax=lambda *args, jaxpr, **params: bind(pe.lower_jaxpr2(jaxpr), args, **params),
    )


def lowered(jaxpr: Jaxpr) -> Jaxpr:
    """A closed jaxpr as it is when its high-level primitives have been expanded."""
    return pe.lower_jaxpr2(jaxpr) if jaxpr.is_high else jaxpr


def bind_again(eqn: Eqn, args: Sequence[Array], params: Params) -> list[Array]:
    """Apply the primitive of an equation, as if from the line that made it."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
        with eqn.ctx.manager:
            found = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(params))
    return list(found) if eqn.primitive.multiple_results else [found]


def is_partitionable(eqn: Eqn) -> bool:
    """The value of `jax_threefry_partitionable` under which an equation was made."""
    with eqn.ctx.manager:
        return config.threefry_partitionable.value


def is_plain_call(eqn: Eqn) -> bool:
    """Whether a call says nothing about where its values lie or how it is compiled."""
    params = eqn.params
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    layouts = (*params.get("in_layouts", ()), *params.get("out_layouts", ()))
    is_placed = any(type(x).__name__ != "UnspecifiedValue" for x in shardings) or any(layouts)
    return not is_placed and all(is_plain_array(x.aval) for x in eqn.invars)


def has_effects(eqn: Eqn) -> bool:
    """Whether an equation does anything but compute, on values and on the refs that it makes."""
    harmless = (core.NamedAxisEffect, core.InternalMutableArrayEffect)
    return any(not isinstance(effect, harmless) for effect in eqn.effects)


def is_plain_array(aval: Any) -> bool:
    """Whether a type is that of an array of known shape, and so no ref, token or void tangent."""
    is_array = isinstance(aval, core.ShapedArray) and aval.dtype != jax.dtypes.float0
    return is_array and all(isinstance(n, int | np.integer) for n in aval.shape)


def is_literal_array(x: object) -> bool:
    """Whether it is one of the constants that JAX may hand to a function in place of an array."""
    return type(x).__name__ == "TypedNdArray"


def nbytes(aval: Aval) -> int:
    shape, dtype = physical_type(aval) if is_plain_array(aval) else ((0,), np.dtype(bool))
    return math.prod(shape) * dtype.itemsize


def call_stack(eqn: Eqn) -> list[types.CodeType]:
    """The code of each frame that led to an equation, the innermost first."""
    traceback = eqn.source_info.traceback
    return list(traceback.raw_frames()[0]) if traceback else []


def weaken(x: jax.Array) -> jax.Array:
    """`x` with a weak type, so that it promotes as a Python scalar does."""
    convert = jax.lax.convert_element_type_p
    return convert.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def weak_as(x: jax.Array, like: core.ShapedArray) -> jax.Array:
    """`x`, weakly typed if `like` is, so that it promotes as it does with no gradient."""
    return weaken(x) if like.weak_type and not jax.typeof(x).weak_type else x


def equations(jaxpr: Jaxpr) -> Iterator[Eqn]:
    """The equations of a jaxpr, open or closed, and of each one inside it, once."""
    pending, seen = [open_jaxpr(jaxpr)[0]], set()
    while pending:
        for eqn in pending.pop().eqns:
            yield eqn
            for inner in inner_jaxprs(eqn):
                if id(inner) not in seen:  # Calls share jaxprs, so as a tree it may be vast.
                    seen.add(id(inner))
                    pending.append(open_jaxpr(inner)[0])


def without_constants(jaxpr: Jaxpr) -> core.Jaxpr:
    """A jaxpr that takes the constants of this one as its first arguments."""
    return pe.convert_constvars_jaxpr(open_jaxpr(jaxpr)[0])


def varying_axes(aval: Any) -> frozenset[Any]:
    """The `shard_map` axes along which a value of this type varies."""
    return aval.mat.varying


def vary(x: object, axes: frozenset[Hashable]) -> Any:
    """Mark `x` as varying along the `shard_map` axes in `axes` too."""
    missing = axes - varying_axes(jax.typeof(x))
    return core.pvary(x, tuple(sorted(missing, key=str))) if missing else x


def array_type(shape: Sequence[int], dtype: Any, like: Any = None) -> core.ShapedArray:
    """An unsharded array type, on the mesh and with the varying axes of the type `like`."""
    if like is None:
        return core.ShapedArray(tuple(shape), dtype)
    sharding = like.sharding.update(spec=jax.P(*[None] * len(shape)))
    return like.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


@contextlib.contextmanager
def plain_tracing() -> Iterator[None]:
    """Trace as `jit` does on one device, whatever mode the caller is in."""
    with config._check_vma(False), jax.disable_jit(False), config.eager_constant_folding(False):
        yield


@contextlib.contextmanager
def internal_tracing() -> Iterator[None]:
    """Trace a function of our own, free of the caller's mesh and promotion checks."""
    with (
        plain_tracing(),
        mesh_lib.use_abstract_mesh(mesh_lib.empty_abstract_mesh)
        if not mesh_lib.get_abstract_mesh().empty
        else contextlib.nullcontext(),
        lenient_promotion(),
    ):
        yield


def lowered_function(primitive: core.Primitive) -> Callable | None:
    """The JAX function that a primitive is lowered as on a CPU, if it is lowered as one."""
    entry = mlir._platform_specific_lowerings["cpu"].get(primitive) or mlir._lowerings.get(
        primitive
    )
    if entry is None or getattr(entry.rule, "__code__", None) is not _LOWER_FUN:
        return None
    return cast(Any, entry.rule).__closure__[_LOWER_FUN.co_freevars.index("fun")].cell_contents


_LOWER_FUN = mlir.lower_fun(id).__code__


def sampler(name: str) -> Callable:
    """A private function of `jax.random`."""
    from jax._src.random import core as samplers

    if not hasattr(samplers, name):
        raise NotImplementedError(_lacks(f"`{name}`"))
    return getattr(samplers, name)


def gamma_derivative(a: Array, x: Array) -> Array:
    return jax.lax.random_gamma_grad(a, x)  # pyright: ignore[reportCallIssue]


def lapack_handler(target: str) -> int | None:
    """The address of an FFI handler of jaxlib's, whose library is loaded if it was not."""
    from jaxlib.cpu import _lapack  # pyright: ignore[reportAttributeAccessIssue]

    _lapack.initialize()
    if (capsule := _lapack.registrations().get(target)) is None:
        return None
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    found = name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, found)


def lower_whole(fn: Callable[..., Sequence[Array]], ctx: LoweringContext, *args: object) -> Any:
    """Lower a function of arrays that each device holds whole, with no mesh in their types.

    The arrays that it makes have no mesh and no varying axes, so its arguments must have none.
    """
    with internal_tracing():
        avals_in, avals_out = (
            [core.ShapedArray(x.shape, x.dtype) for x in cast(Sequence[core.ShapedArray], avals)]
            for avals in (ctx.avals_in, ctx.avals_out)
        )
        plain = ctx.replace(avals_in=avals_in, avals_out=avals_out)
        results = mlir.lower_fun(fn, multiple_results=True)(plain, *args)
    if plain.tokens_out is not None:
        ctx.set_tokens_out(plain.tokens_out)
    return results


def lower_jaxpr(closed: Jaxpr, ctx: LoweringContext, *args: Any) -> Sequence[object]:
    """Lower a jaxpr that makes no refs in place, as `mlir.lower_fun` does after it has traced."""
    jaxpr, consts = open_jaxpr(closed)
    module = ctx.module_context
    results, tokens = mlir.jaxpr_subcomp(
        module if ctx.platforms is None else module.replace(platforms=ctx.platforms),
        jaxpr,
        ctx.name_stack,
        ctx.tokens_in,
        mlir.ir_consts(consts, [var.aval for var in jaxpr.constvars]),
        *args,
        dim_var_values=ctx.dim_var_values,
        const_lowering=ctx.const_lowering,
        outer_traceback=None,
    )
    ctx.set_tokens_out(tokens)
    return results


def tracing_flags() -> dict[str, object]:
    """The flags on which JAX's own traces depend, with their values in this thread."""
    values = jax.config.values
    return {name: values[name] for name in sorted(config.trace_context_names()) if name in values}


@contextlib.contextmanager
def separate_tracing() -> Iterator[None]:
    """Trace a whole program of our own, whatever is being traced now."""
    with core.eval_context(), jax.disable_jit(False), lenient_promotion():
        yield


@contextlib.contextmanager
def outside_shard_map(mesh: jax.sharding.Mesh) -> Iterator[None]:
    """Trace a whole program on a mesh, although the code that is being traced has manual axes."""
    home: Any = mesh_lib if hasattr(mesh_lib, "device_context") else config
    abstract, concrete = home.abstract_mesh_context_manager, home.device_context
    before = abstract.swap_local(mesh.abstract_mesh), concrete.swap_local(mesh)
    axes = core.trace_ctx.axis_env
    core.trace_ctx.set_axis_env(core.top_axis_env)
    try:
        yield
    finally:
        core.trace_ctx.set_axis_env(axes)
        concrete.set_local(before[1])
        abstract.set_local(before[0])


def concrete_mesh() -> jax.sharding.Mesh:
    """That of `jax.set_mesh`, which code under `jit` may not ask for."""
    return mesh_lib.get_concrete_mesh()


def checks_varying_axes() -> bool:
    return config._check_vma.value


def argument_shardings(values: Sequence[object]) -> list[jax.NamedSharding | None]:
    """For each value that is an argument of the `jit` being traced, where its caller has put it.

    Types say nothing of automatic axes, and JAX has no way to ask, so this reads its frames.
    """
    given: dict[int, object] = {}
    frame, trace = sys._getframe(), None
    while frame := frame.f_back:
        module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module == pe.__name__ and name.lstrip("_").startswith("trace_to_jaxpr"):
            trace = frame.f_locals.get("trace", trace)
        elif (module, name) == ("jax._src.pjit", "_trace_for_jit") and trace:
            own = frame.f_locals
            arguments = zip(trace.frame.invars, own["args_ft"].vals, own["in_shardings_flat"])  # noqa: B905
            for var, x, asked in arguments:
                given[id(var)] = asked if isinstance(asked, jax.NamedSharding) else x

    def find(x: object) -> jax.NamedSharding | None:
        if isinstance(x, ad.JVPTracer | ad.LinearizeTracer):
            return find(x.primal)
        if isinstance(x, pe.DynamicJaxprTracer):
            return find(given.get(id(x.val)))
        if isinstance(x, jax.ShapeDtypeStruct | ArrayImpl):
            x = getattr(x, "sharding", None)
        return x if isinstance(x, jax.NamedSharding) else None

    return list(map(find, values))


def is_differentiating() -> bool:
    """Whether a derivative is being taken of the very code that runs now."""
    trace = core.trace_ctx.trace
    while isinstance(trace, batching.BatchTrace):
        trace = trace.parent_trace
    return isinstance(trace, ad.JVPTrace | ad.LinearizeTrace)


def is_transposed(eqn: Eqn) -> bool:
    """Whether reverse mode made an equation, as part of a backward pass."""
    stack = eqn.source_info.name_stack.stack
    return any(type(x).__name__ == "Transform" and x.name == "transpose" for x in stack)


def intercept_gradients(wrap: Callable[[Callable], Callable]) -> None:
    """Have `grad`, `value_and_grad` and `jacrev` differentiate `wrap(fn)`, but not `jax.vjp`."""
    module = vars(sys.modules["jax._src.api"])
    original = module["vjp"]

    @functools.wraps(original)
    def vjp(fun: Callable, *primals: object, **options: object) -> object:
        return original(wrap(fun), *primals, **options)

    module["vjp"] = vjp


def keeps_barriers() -> bool:
    """Whether XLA honours `optimization_barrier`. Its older CPU compilers drop it too early."""
    return jax.default_backend() != "cpu" or _VERSION >= (0, 12)


@contextlib.contextmanager
def lenient_promotion() -> Iterator[None]:
    """JAX's default promotion of ranks and dtypes, even if the caller asked for strictness."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def pallas_tracing(grid: Sequence[Any], names: Sequence[Any]) -> Iterator[None]:
    """Let Pallas's `program_id`, and `axis_index` of the grid's names, work for this grid."""
    with _internals():
        from jax._src.pallas.core import dynamic_grid_dim, tracing_grid_env

    sizes: Any = tuple(n if isinstance(n, int) else dynamic_grid_dim for n in grid)
    with tracing_grid_env(sizes, ()), core.extend_axis_env_nd(list(zip(names, grid, strict=False))):
        yield


def is_pallas_primitive(primitive: core.Primitive) -> bool:
    """Whether Pallas, or one of its back ends that is loaded, defines a primitive."""
    parts = ("", "triton.", "mosaic.", "mosaic_gpu.")
    modules = filter(None, (sys.modules.get(f"jax._src.pallas.{p}primitives") for p in parts))
    return any(primitive is x for module in modules for x in vars(module).values())


def is_exporting(ctx: LoweringContext) -> bool:
    """Whether a lowering rule is running for `jax.export`."""
    return ctx.module_context.lowering_parameters.for_export


def partition_count(ctx: Any) -> int:
    """The number of devices among which XLA will split what a lowering rule emits."""
    context = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return math.prod(n for a, n in context.mesh.shape.items() if a not in context.manual_axes)
    return getattr(context, "num_devices", 1)


def device_count(ctx: Any) -> int:
    """The number of devices that run what a lowering rule emits, each on its own shard or not."""
    context = ctx.module_context.axis_context
    return context.mesh.size if hasattr(context, "mesh") else getattr(context, "num_devices", 1)


def manual_devices(eqn: Eqn) -> int:
    """The devices among which an equation splits its body by hand, as `shard_map` does."""
    axes = eqn.params.get("newly_manual_axes", ())
    return math.prod(eqn.params["mesh"].shape[axis] for axis in axes)


def module_partitions(module: Any) -> int:
    return module.operation.attributes["mhlo.num_partitions"].value


def _sharded_axes(marks: Any) -> list[bool]:
    """From the attributes of an MLIR value, which Shardy and GSPMD write in their own ways."""
    from jax._src.lib.mlir.dialects import sdy

    if "sdy.sharding" in marks:
        dialect: Any = sdy
        dims = dialect.TensorShardingAttr(marks["sdy.sharding"]).dimension_shardings
        return [bool(dialect.DimensionShardingAttr(x).axes) for x in dims]
    text = marks["mhlo.sharding"].value if "mhlo.sharding" in marks else ""
    tiles = re.search(r"devices=\[([\d,]+)", text)
    return [n != "1" for n in tiles[1].split(",")] if tiles else []


def sharded_lengths(module: Any) -> Iterator[int]:
    """The lengths of the sharded axes of an MLIR module's arguments and results."""
    main = next(op for op in module.body.operations if op.operation.name == "func.func")
    for key, values in ("arg_attrs", main.type.inputs), ("res_attrs", main.type.results):
        if key in main.attributes:
            for marks, x in zip(main.attributes[key], values, strict=True):
                yield from itertools.compress(getattr(x, "shape", ()), _sharded_axes(marks))


def is_partitioned(ctx: LoweringContext) -> bool:
    """Whether XLA will split what a lowering rule emits among several devices."""
    return partition_count(ctx) > 1


def partitioned_devices(ctx: LoweringContext) -> tuple[Device, ...]:
    """As many devices as XLA will split a rule's result among, or none if it cannot call back.

    JAX tells the real ones only to primitives that refuse an abstract mesh.
    """
    module = ctx.module_context
    count = getattr(module.axis_context, "num_devices", 1)
    if count < 2 or is_exporting(ctx):
        return ()
    backend = module.get_backend(optional=True) if module.backend else None
    devices = tuple(backend.devices()[:count]) if backend else ()
    return devices if len(devices) == count else ()


def with_devices(ctx: LoweringContext, devices: tuple[Device, ...]) -> LoweringContext:
    """The context that `custom_partitioning` must be lowered in."""
    context = sharding_impls.ShardingContext(len(devices), devices)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))


def spec_on(mesh: mesh_lib.Mesh, x: jax.ShapeDtypeStruct) -> jax.P | None:
    """How XLA has sharded an array, in the axes of a mesh, if they can say it."""
    if x.sharding is None:  # With Shardy off, XLA asks before it has decided on every operand.
        return jax.P()
    sharding = x.sharding._to_xla_hlo_sharding(x.ndim)
    try:
        return sharding_impls.parse_flatten_op_sharding(sharding, mesh)[0]
    except (AssertionError, KeyError, NotImplementedError, StopIteration, ValueError):
        return None


def user_frames(traceback: Traceback) -> Iterator[tuple[str, int]]:
    """The file and line of each frame of an equation's traceback that lies outside JAX."""
    for frame in source_info_util.user_frames(traceback):
        yield frame.file_name, frame.start_line


def is_in_pallas_kernel() -> bool:
    pallas = sys.modules.get("jax._src.pallas.core")
    return pallas is not None and pallas.current_grid_env() is not None


def hold_weakly(cls: type) -> None:
    """Keep JAX's caches from pinning the parameters of this class, as it does for jaxprs."""
    weakref_cache_key_types.add(cls)


def written_inputs(closed: Jaxpr) -> list[bool]:
    """For each argument of a jaxpr, whether it is a ref that the jaxpr writes."""
    jaxpr, _ = open_jaxpr(closed)
    writes = [e.input for e in jaxpr.effects if isinstance(e, WriteEffect | AccumEffect)]
    return [any(var is written for written in writes) for var in jaxpr.invars]


def in_sharded_vmap() -> bool:
    """Whether a `vmap` around the caller maps a dimension that is explicitly sharded."""
    return bool(core.get_axis_env().explicit_mesh_axis_names)


def replicate(x: object) -> Any:
    """`x`, whole on each device of the explicit mesh axes that it is sharded over."""
    sharding = jax.typeof(x).sharding
    if all(axis is None for axis in sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.P()))


def shard_like(x: object, like: object) -> Any:
    """`x`, with the sharding over explicit mesh axes that the array or type `like` has."""
    sharding = getattr(jax.typeof(like) if isinstance(like, jax.Array) else like, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or all(axis is None for axis in sharding.spec):
        return x
    is_explicit = set(sharding.mesh.explicit_axes) >= set(jax.tree.leaves(tuple(sharding.spec)))
    return jax.sharding.reshard(x, sharding) if is_explicit else x


def free_refs() -> contextlib.AbstractContextManager[object]:
    """Let a traced function return a ref, as a loop's body does with one that it carries."""
    return config.mutable_array_checks(False)


def physical_type(aval: Any) -> tuple[tuple[int, ...], Any]:
    """The shape and dtype of the data of an array or a ref. A key's has dimensions of its own."""
    if not isinstance(aval.dtype, np.dtype):
        aval = core.physical_aval(getattr(aval, "inner_aval", aval))
    return tuple(aval.shape), aval.dtype


def key_impl(typed: Any) -> KeyImpl | None:
    if isinstance(dtype := typed.dtype, np.dtype):  # This test is much the quicker.
        return None
    return dtype._impl if jax.numpy.issubdtype(dtype, jax.dtypes.prng_key) else None


def holds_keys(aval: core.ShapedArray) -> bool:
    """Whether it is the type of PRNG keys, or could be that of raw ones."""
    return key_impl(aval) is not None or (aval.dtype == np.uint32 and aval.shape[-1:] == (2,))


def shape_of(atom: Any) -> tuple[int, ...]:
    """The shape of a variable or a literal of a jaxpr."""
    return tuple(atom.aval.shape)


def spec_of(atom: Any) -> jax.P:
    """How its type says that a variable or a literal is sharded."""
    return atom.aval.sharding.spec


def is_meshless_array(aval: Any) -> bool:
    """Whether it is a plain array whose type says nothing of a mesh."""
    return is_plain_array(aval) and aval.sharding.mesh.empty
