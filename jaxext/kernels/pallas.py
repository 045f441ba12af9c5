"""`pallas_call`: run a kernel that was written for Pallas."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from jaxext.kernels import specs
from jaxext.kernels.decorator import Kernel, name_of
from jaxext.kernels.definition import Definition


def pallas_call(
    kernel: Callable[..., None],
    out_shape: PyTree,
    *,
    grid_spec: Any = None,
    grid: Any = (),
    in_specs: PyTree = None,
    out_specs: PyTree = None,
    scratch_shapes: PyTree = (),
    input_output_aliases: Mapping[int, int] | None = None,
    debug: bool = False,
    interpret: object = False,
    name: str | None = None,
    compiler_params: object = None,
    cost_estimate: object = None,
    metadata: object = None,
) -> Kernel:
    """Pallas's `pallas_call`, with every JAX transformation and the back ends of `jx.kernel`.

    The body may use Pallas's operations and ours. The result is that of running the grid in order,
    as Pallas's interpreter does, and the axes that are provably independent run in parallel.
    `debug`, `interpret`, `compiler_params`, `cost_estimate` and `metadata` are ignored. What is
    specific to one chip, such as DMA and semaphores, is refused.

    ```python
    from jax.experimental import pallas as pl

    def square(x, out):
        out[pl.program_id(0)] = x[pl.program_id(0)] ** 2

    x = jnp.arange(4.0)
    jax.grad(lambda x: jx.pallas_call(square, x, grid=4)(x).sum())(x)  # [0, 2, 4, 6]
    ```
    """
    from jaxext.kernels import pallas_rules

    label = name_of("pallas_call: `kernel`", kernel, name)
    in_specs, out_specs = _ours(in_specs), _ours(out_specs)
    if grid_spec is not None:
        if grid != () or in_specs is not None or out_specs is not None or scratch_shapes:
            raise ValueError(
                f"{label}: `grid_spec` holds the grid, the specs and the scratch shapes, "
                "so leave out `grid`, `in_specs`, `out_specs` and `scratch_shapes`."
            )
        names = grid_spec.grid_names
        grid = tuple(zip(names, grid_spec.grid, strict=True)) if names else grid_spec.grid
        in_specs, out_specs = _ours(grid_spec.in_specs), _ours(grid_spec.out_specs)
        scratch_shapes = grid_spec.scratch_shapes
    named = isinstance(grid, Sequence) and all(isinstance(axis, tuple) for axis in grid)
    names = tuple(name for name, _ in grid) if named else ()
    grid = specs.check_grid(label, tuple(size for _, size in grid) if named else grid)
    if names and not all(isinstance(n, int) for n in grid):
        raise NotImplementedError(
            f"{label}: a `grid` with names cannot have a traced size. Drop the names."
        )
    for x in jax.tree.leaves(scratch_shapes):
        pallas_rules.check_allocation("`scratch_shapes`", x)
    for x in jax.tree.leaves(out_shape):
        pallas_rules.check_allocation("`out_shape`", x)
    prefetched = getattr(grid_spec, "num_scalar_prefetch", 0)

    def inputs(*args: PyTree) -> PyTree:
        if in_specs is None or not prefetched:
            return in_specs
        return (*[None] * prefetched, *_with_tables(in_specs, args[:prefetched]))

    def outputs(*args: PyTree) -> PyTree:
        return _with_tables(out_specs, args[:prefetched])

    out_shape = tuple(out_shape) if isinstance(out_shape, list) else out_shape
    body = _with_parameters(kernel, out_shape, scratch_shapes)
    settings = out_shape, grid, inputs, outputs, scratch_shapes, dict(input_output_aliases or {})
    return Kernel(Definition(body, label, *settings, dialect=pallas_rules.Pallas(grid, names)))


def _ours(tree: PyTree) -> PyTree:
    """Specs, with `None` for Pallas's `no_block_spec`."""
    return jax.tree.map(
        lambda x: None if type(x).__name__ == "NoBlockSpec" else x, tree, is_leaf=specs.is_spec
    )


def _with_tables(tree: PyTree, tables: Sequence[Any]) -> PyTree:
    """Specs whose index maps get the prefetched arrays after the program ids."""

    def convert(spec: Any) -> Any:
        if not tables or not specs.is_spec(spec) or spec.index_map is None:
            return spec
        return specs.BlockSpec(spec.block_shape, lambda *ids: spec.index_map(*ids, *tables))

    return jax.tree.map(convert, tree, is_leaf=specs.is_spec)


def _with_parameters(
    body: Callable[..., None], out_shape: PyTree, scratch: PyTree
) -> Callable[..., None]:
    """Pallas spreads a named tuple of outputs over parameters, and a dict of scratch by keyword."""
    spread, keywords = hasattr(out_shape, "_fields"), isinstance(scratch, dict)
    if not spread and not keywords:
        return body
    trailing = 1 if keywords else len(scratch)

    def adapted(*refs: PyTree) -> None:
        first, rest = refs[: len(refs) - trailing], refs[len(refs) - trailing :]
        first = (*first[:-1], *first[-1]) if spread else first
        return body(*first, **rest[0]) if keywords else body(*first, *rest)

    return adapted
