"""The `kernel` decorator."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp

from jaxext import _compat, backends
from jaxext._compat import TransformedRef
from jaxext.backends.ir import keys
from jaxext.backends.ir.evaluate import raw
from jaxext.backends.ir.nodes import Kernel as Program
from jaxext.kernels import specs
from jaxext.kernels.call import call
from jaxext.kernels.tracing import Operand, Traced, ref_names, trace
from jaxext.primitives.indexing import is_ref


@dataclasses.dataclass(frozen=True)
class Definition:
    """The arguments of `kernel`."""

    body: Callable[..., Any]
    name: str
    out_shape: Any
    grid: Any
    in_specs: Any
    out_specs: Any
    scratch_shapes: Any
    aliases: Mapping[int, int]
    sequential: Any
    backend: str | None
    options: Mapping[str, Any]


class Kernel:
    """A function that `jx.kernel` made. Its keyword arguments are static."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.body, updated=())
        del self.__wrapped__  # pyright: ignore[reportAttributeAccessIssue]
        self.__name__ = definition.name
        self._definition = definition

        def run(static: Any, *args: Any) -> Any:
            return _run(definition, args, {key: value for key, _, value in static})

        run.__name__ = run.__qualname__ = definition.name
        self._compiled = jax.jit(run, static_argnums=0, inline=True)

    def __call__(self, *args: Any, **static: Any) -> Any:
        name = self._definition.name
        for key, value in static.items():
            if any(isinstance(x, jax.Array) for x in jax.tree.leaves(value)):
                raise TypeError(
                    f"{name}: the keyword `{key}` is static, so pass its array by position."
                )
        refs = _check_arguments(name, args)
        key = tuple((key, type(static[key]), static[key]) for key in sorted(static))
        if refs or not _is_hashable(key) or backends.resolve(self._definition.backend) == "debug":
            return _run(self._definition, args, static)
        return self._compiled(key, *args)

    def source(self, *args: Any, backend: str | None = None, **static: Any) -> str:
        """The code that a back end generates for these arguments, or for their shapes."""
        backend = backends.resolve(backend or self._definition.backend)
        definition, found = dataclasses.replace(self._definition, backend=backend), []
        jax.make_jaxpr(lambda *args: found.append(_trace(definition, args, static)[0].kernel))(
            *args
        )
        return backends.source(found[0])

    def __repr__(self) -> str:
        return f"<jaxext kernel {self._definition.name}>"


def _is_hashable(x: Any) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


def _check_arguments(name: str, args: Any) -> bool:
    """Whether any argument is a ref."""
    found = False
    for path, x in jax.tree.leaves_with_path(args):
        where = f"`args{jax.tree_util.keystr(path)}`"
        if isinstance(x, TransformedRef):
            raise TypeError(f"{name}: {where} is a view. Pass the whole ref, with a `BlockSpec`.")
        try:
            found |= is_ref(x) or not jax.typeof(x)
        except TypeError:
            raise TypeError(
                f"{name}: {where} is {x!r}, which is not an array. Pass it as a keyword, which is static."
            ) from None
    return found


def _operands(
    name: str, argument: str, tree: Any, labels: Sequence[str], spec_tree: Any
) -> list[Operand]:
    """An operand for each leaf of a tuple of parts, each of which has a label."""
    leaves = jax.tree.leaves_with_path(tree)
    found = []
    for (path, x), spec in zip(leaves, spec_tree or [None] * len(leaves)):
        label = labels[path[0].idx] + jax.tree_util.keystr(path[1:])
        type_ = specs.check_type(name, argument, x)
        found.append(Operand(label, type_, specs.check_spec(name, label, spec, type_.shape)))
    return found


def _alias(
    name: str, aliases: Mapping[int, int], inputs: list[Operand], outputs: list[Operand]
) -> None:
    for i, o in aliases.items():
        if (
            i not in range(len(inputs))
            or o not in range(len(outputs))
            or outputs[o].array is not None
        ):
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


def _trace(
    definition: Definition, args: Any, static: Mapping[str, Any]
) -> tuple[Traced, list[Operand], Any]:
    name = definition.name
    args = jax.tree.map(lambda x: x if is_ref(x) else jnp.asarray(x), args)

    def setting(x: Any) -> Any:
        return x(*args, **static) if callable(x) and not dataclasses.is_dataclass(x) else x

    def parts(tree: Any) -> tuple[Any, ...]:
        return () if tree is None else tuple(tree) if type(tree) in (list, tuple) else (tree,)

    grid = specs.check_grid(name, setting(definition.grid))
    out_shape = setting(definition.out_shape)
    groups = args, parts(out_shape), parts(setting(definition.scratch_shapes))
    labels = ref_names(name, definition.body, list(map(len, groups)), static)
    in_specs = specs.spread_specs(name, "in_specs", setting(definition.in_specs), args)
    out_specs = specs.spread_specs(name, "out_specs", setting(definition.out_specs), out_shape)
    inputs = _operands(name, "args", args, labels, in_specs)
    outputs = _operands(name, "out_shape", groups[1], labels[len(args) :], out_specs)
    scratch = _operands(
        name, "scratch_shapes", groups[2], labels[len(args) + len(groups[1]) :], None
    )
    for operand, x in zip(inputs, jax.tree.leaves(args)):
        operand.array = x
    for operand in outputs:
        operand.is_output = True
    for operand in scratch:
        operand.is_scratch = True
    _alias(name, definition.aliases, inputs, outputs)
    structure = jax.tree.structure(sum(groups, ()))

    def body(*refs: Any) -> None:
        if (result := definition.body(*jax.tree.unflatten(structure, refs), **static)) is not None:
            raise TypeError(
                f"{name}: the body returned a {type(result).__name__}, but it must return nothing. "
                "Write the result to its output ref, as in `out[...] = result`."
            )

    def sequential(program: Program) -> set[int]:
        axes = definition.sequential
        if callable(axes):
            return axes(program)
        axes = tuple(axes) if isinstance(axes, Sequence) else (axes,)
        if not all(isinstance(axis, int) and -len(grid) <= axis < len(grid) for axis in axes):
            raise ValueError(
                f"{name}: `sequential` is {axes}, but must list axes of the grid {grid}."
            )
        return {axis % len(grid) for axis in axes}

    options = tuple((key, setting(x)) for key, x in definition.options.items() if x is not None)
    backend = backends.resolve(definition.backend)
    traced = trace(
        name, body, inputs + outputs + scratch, grid, sequential, backend=backend, options=options
    )
    return traced, inputs + outputs, out_shape


def _run(definition: Definition, args: Any, static: Mapping[str, Any]) -> Any:
    traced, operands, out_shape = _trace(definition, args, static)
    arrays = {
        b: _compat.replicate(raw(x[...] if is_ref(x) else x)) for b, x in traced.arrays.items()
    }
    results = call(traced.kernel, arrays)
    for buffer, ref in traced.arrays.items():
        if is_ref(ref) and buffer in results:
            ref[...] = _compat.shard_like(_typed(results[buffer], ref), jax.typeof(ref))
    found = [results[b] for b, x in zip(traced.buffers, operands) if x.is_output]
    templates, structure = jax.tree.flatten(out_shape)
    return jax.tree.unflatten(
        structure, [_compat.shard_like(_typed(x, t), t) for x, t in zip(found, templates)]
    )


def _typed(x: Any, like: Any) -> Any:
    impl = keys.impl_of(like)
    return jax.random.wrap_key_data(x, impl=impl) if impl else x


@overload
def kernel(body: Callable[..., None], /, *, out_shape: Any, **settings: Any) -> Kernel: ...
@overload
def kernel(
    body: None = None, /, *, out_shape: Any, **settings: Any
) -> Callable[[Callable[..., None]], Kernel]: ...


def kernel(  # pyright: ignore[reportInconsistentOverload]
    body: Callable[..., None] | None = None,
    /,
    *,
    out_shape: Any,
    grid: Any = (),
    in_specs: Any = None,
    out_specs: Any = None,
    scratch_shapes: Any = (),
    input_output_aliases: Mapping[int, int] | None = None,
    sequential: int | Sequence[int] = (),
    backend: str | None = None,
    name: str | None = None,
    num_warps: Any = None,
    num_stages: Any = None,
) -> Any:
    """Make a function of arrays from a body that works on refs. It is a decorator or a plain call.

    The body runs once for each point of the grid, with refs for the inputs, then the outputs, then
    the scratch. These programs run in any order or at once, and share a written cell only through
    atomics. Every JAX transformation works on the result.

    ```python
    @jx.kernel(out_shape=lambda x: x, grid=lambda x: jx.cdiv(len(x), 128))
    def cube(x, out):
        lane = jx.program_id(0) * 128 + jnp.arange(128)
        live = lane < x.shape[0]
        jx.store(out, lane, jx.load(x, lane, mask=live) ** 3, mask=live)

    jax.grad(lambda x: cube(x).sum())(jnp.arange(4.0))  # [0, 3, 12, 27]
    ```

    Args:
        out_shape: A pytree of anything with a shape and a dtype. Outputs start as zeros. A tuple or
            list gives the body one parameter for each item.
        grid: The number of programs along each axis.
        in_specs: A `BlockSpec`, or `None` for the whole array, for each argument.
        out_specs: The same for each output.
        scratch_shapes: Like `out_shape`, for refs that are each program's own.
        input_output_aliases: `{i: o}` starts output `o` as a copy of input `i`.
        sequential: The grid axes that run in order. Scratch lives on along them. An axis that the
            `index_map` of a plainly written output ignores is sequential too.
        backend: `"cpu"`, `"xla"`, `"triton"` or `"debug"`. With `None`, see `use_backend`.
        name: The name in messages and generated code.
        num_warps: Triton's warps for each program. The other back ends ignore it.
        num_stages: Triton's pipeline depth. The other back ends ignore it.

    `out_shape`, `grid`, the specs, `scratch_shapes`, `num_warps` and `num_stages` may be functions
    of the call's arguments. The call's keywords are static, and go to them and to the body.
    """
    backends.check_name("kernel: `backend`", backend)

    def decorate(body: Callable[..., None]) -> Kernel:
        if not callable(body):
            raise TypeError(f"kernel: `body` must be a function of refs, but it is {body!r}.")
        label = name or getattr(getattr(body, "func", body), "__name__", "kernel")
        options = {"num_warps": num_warps, "num_stages": num_stages}
        settings = (
            out_shape,
            grid,
            in_specs,
            out_specs,
            scratch_shapes,
            dict(input_output_aliases or {}),
        )
        return Kernel(Definition(body, str(label), *settings, sequential, backend, options))

    return decorate if body is None else decorate(body)
