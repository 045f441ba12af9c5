"""How a call's arguments and results meet the traced body."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._compat import Params
from jaxext._compiler.ir.primitive import raw
from jaxext.kernels import specs
from jaxext.kernels._checked import call_in_order
from jaxext.kernels._fills import check_fill
from jaxext.kernels._tracing import Operand, Traced, trace
from jaxext.kernels.definition import Definition
from jaxext.primitives.indexing import is_ref


def _ref_names(name: str, body: Callable, counts: Sequence[int], static: Params) -> list[str]:
    """The names of the body's parameters, after a check that it takes this many refs."""
    total = sum(counts)
    try:
        signature = inspect.signature(body)
    except (TypeError, ValueError):
        return [f"ref{k}" for k in range(total)]
    try:
        signature.bind(*range(total), **static)
    except TypeError as error:
        raise TypeError(
            f"{name}: the body takes {signature}, but gets {total} refs ({counts[0]} for inputs, "
            f"{counts[1]} for outputs and {counts[2]} for scratch) and the keywords "
            f"{sorted(static)}: {error}. Give it a parameter for each, in that order."
        ) from None
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [p.name for p in signature.parameters.values() if p.kind in positional]
    return (names + [f"ref{k}" for k in range(len(names), total)])[:total]


def _operands(
    name: str, argument: str, tree: PyTree, labels: Sequence[str], spec_tree: PyTree = None
) -> list[Operand]:
    """An operand for each leaf of a tuple of parts, each of which has a label."""
    leaves: list[Any] = jax.tree.leaves_with_path(tree)
    found = []
    for (path, x), spec in zip(leaves, spec_tree or [None] * len(leaves), strict=True):
        label = labels[int(path[0].idx)] + jax.tree_util.keystr(path[1:])
        type_ = specs.check_type(name, argument, x)
        found.append(Operand(label, type_, specs.check_spec(name, label, spec, type_.shape)))
    return found


def _alias(
    name: str, aliases: Mapping[int, int], inputs: list[Operand], outputs: list[Operand]
) -> None:
    for i, o in aliases.items():
        known = i in range(len(inputs)) and o in range(len(outputs))
        if not known or outputs[o].array is not None:
            raise ValueError(
                f"{name}: `input_output_aliases` maps {i!r} to {o!r}. It must map positions among "
                f"the {len(inputs)} input arrays to distinct ones among the {len(outputs)} outputs."
            )
        if inputs[i].type != outputs[o].type or is_ref(inputs[i].array):
            raise ValueError(
                f"{name}: `input_output_aliases` pairs `{inputs[i].name}`, a "
                f"{jax.typeof(inputs[i].array)}, with `{outputs[o].name}`, of shape "
                f"{outputs[o].type.shape} and dtype {outputs[o].type.dtype}. "
                "They must be arrays of the same shape and dtype."
            )
        inputs[i].alias, outputs[o].array = outputs[o], inputs[i].array


def _fill(name: str, fills: Sequence[object], outputs: Sequence[Operand]) -> None:
    """A filled output starts as a full array, so transformations treat it as they do an alias."""
    for fill, output in zip(fills, outputs, strict=True):
        if fill is None:
            continue
        if output.array is not None:
            raise ValueError(
                f"{name}: `out_fill` gives a value for `{output.name}`, which starts as an input "
                "by `input_output_aliases`. Give `None` for that output."
            )
        if (scalar := check_fill(name, output.name, fill, output.type.dtype)) is not None:
            output.array = jnp.broadcast_to(scalar, output.type.shape)


def _parts(tree: PyTree) -> tuple[object, ...]:
    """What the body gets as separate parameters."""
    if tree is None:
        return ()
    return tuple(tree) if type(tree) in (list, tuple) else (tree,)


def _evaluate(name: str, argument: str, x: object, args: PyTree, static: Params) -> object:
    """A setting, which may be a function of the call's arguments."""
    if not callable(x) or dataclasses.is_dataclass(x) or isinstance(x, type):
        return x
    try:
        inspect.signature(x).bind(*args, **static)
    except ValueError:
        pass  # Some builtins have no signature.
    except TypeError as error:
        raise TypeError(
            f"{name}: `{argument}` is a function, so it must take the call's {len(args)} arguments "
            f"and the keywords {sorted(static)}: {error}. Add `**_` to ignore keywords."
        ) from None
    return x(*args, **static)


def trace_call(definition: Definition, args: PyTree, static: Params) -> tuple[Traced, PyTree]:
    """The traced body, and the `out_shape` of this call."""
    name = definition.name
    args = jax.tree.map(lambda x: x if is_ref(x) else jnp.asarray(x), args)

    def setting(argument: str) -> PyTree:
        return _evaluate(name, argument, getattr(definition, argument), args, static)

    grid = specs.check_grid(name, setting("grid"))
    sequential = specs.check_axes(name, definition.sequential, grid)
    out_shape = setting("out_shape")
    groups = args, _parts(out_shape), _parts(setting("scratch_shapes"))
    labels = _ref_names(name, definition.body, list(map(len, groups)), static)
    in_specs = specs.spread_specs(name, "in_specs", setting("in_specs"), args)
    out_specs = specs.spread_specs(name, "out_specs", setting("out_specs"), out_shape)
    inputs = _operands(name, "args", args, labels, in_specs)
    outputs = _operands(name, "out_shape", groups[1], labels[len(args) :], out_specs)
    scratch = _operands(name, "scratch_shapes", groups[2], labels[len(args) + len(groups[1]) :])
    for operand, x in zip(inputs, jax.tree.leaves(args), strict=True):
        operand.array, operand.is_weak = x, not is_ref(x) and jax.typeof(x).weak_type
    _alias(name, definition.aliases, inputs, outputs)
    _fill(name, specs.spread(name, "out_fill", setting("out_fill"), out_shape), outputs)
    structure = jax.tree.structure(sum(groups, ()))

    def body(*refs: jax.Ref) -> None:
        if (result := definition.body(*jax.tree.unflatten(structure, refs), **static)) is not None:
            kind = "an array" if isinstance(result, jax.Array) else f"a {type(result).__name__}"
            raise TypeError(
                f"{name}: the body returned {kind}, but it must return nothing. "
                "Write the result to its output ref, as in `out[...] = result`."
            )

    given = {key: x for key, x in definition.options.items() if x is not None}
    options = tuple((key, _evaluate(name, key, x, args, static)) for key, x in given.items())
    return trace(definition, body, inputs, outputs, scratch, grid, sequential, options), out_shape


def run(definition: Definition, args: PyTree, static: Params) -> PyTree:
    """Trace the body and call it."""
    traced, out_shape = trace_call(definition, args, static)
    arrays = {b: raw(x[...] if is_ref(x) else x) for b, x in traced.arrays.items()}
    results = call_in_order(traced.order, arrays)
    for buffer, ref in traced.arrays.items():
        if is_ref(ref) and buffer in results:
            x, like = results[buffer], jax.typeof(ref)
            ref[...] = _like(x if any(like.sharding.spec) else _compat.replicate(x), like)
    found = [results[buffer] for buffer in traced.outputs]
    templates, structure = jax.tree.flatten(out_shape)
    return jax.tree.unflatten(structure, map(_like, found, templates))


def _like(x: Any, template: Any) -> Array:
    impl = _compat.key_impl(template)
    return _compat.shard_like(jax.random.wrap_key_data(x, impl=impl) if impl else x, template)
