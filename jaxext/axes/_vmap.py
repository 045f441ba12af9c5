"""`jax.vmap` over a named axis."""

from collections.abc import Callable

import jax
from jaxtyping import Array, PyTree

from jaxext._jaxprs.trees import Skeleton
from jaxext.axes._axis import AxisSelection, AxisSelector, as_selectors
from jaxext.axes._placement import mesh_axes, resharded_along
from jaxext.axes._trees import Sliced, behind, is_named_or_shaped, slice_arguments, take_arrays


def vmap(
    f: Callable,
    axis: AxisSelection,
    *,
    is_mapped: bool | Callable[[PyTree], bool] = is_named_or_shaped,
) -> Callable:
    """Vectorise `f` over `axis`, or over several axes, the first outermost.

    A named array that has the axis is mapped wherever the axis lies, and an unnamed array of rank
    1 or more along its first dimension. Everything else, and any leaf that `is_mapped` rejects, is
    passed whole. Array outputs get the axis in front.

    ```python
    x = jx.named(jnp.ones((2, 3)), ("batch", "embed"))
    jx.vmap(lambda row: row.sum("embed"), "batch")(x)
    ```
    """
    if not callable(f):
        raise TypeError(f"`f` must be callable, got {f!r}. Write jx.vmap(f, axis)(*args).")

    def over(inner: Callable, one: AxisSelector) -> Callable:
        def mapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
            return map_sliced(inner, slice_arguments(one, args, kwargs, is_mapped, f))

        return mapped

    result = f
    for one in reversed(as_selectors(axis)):
        result = over(result, one)
    return result


def map_sliced(f: Callable, sliced: Sliced) -> PyTree:
    def flat(arrays: list[Array]) -> tuple[list[Array], Skeleton]:
        args, kwargs = sliced.skeleton.fill(arrays)
        # Python numbers stay as they are: in a module they are settings, not data.
        return take_arrays(f(*args, **kwargs), scalars=False)

    axis = sliced.axis
    pairs = list(zip(sliced.arrays, sliced.dims, strict=True))
    # JAX wants the mapped dimensions all sharded alike.
    sharded = ((x, entry) for x, dim in pairs if (entry := mesh_axes(x)[dim]))
    like, entry = next(sharded, (None, ()))
    arrays = [resharded_along(x, dim, entry, like) for x, dim in pairs]
    outputs, skeleton = jax.vmap(flat, (sliced.dims,), axis_size=axis.size)(arrays)
    return behind(skeleton, axis.name).fill(outputs)
