"""`scan`, `fold` and `map` over a named axis."""

import dataclasses
import numbers
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree

from jaxext.axes import _trees
from jaxext.axes._axis import Axis, AxisSelector, as_selector
from jaxext.axes._placement import resharded_along
from jaxext.axes._trees import Selection, Sliced
from jaxext.loops._body import trace_body
from jaxext.loops._policy import Remat, ScanCheckpointPolicy, as_policy, is_count
from jaxext.loops._report import observe, report
from jaxext.loops._scans.dispatch import check_names, run_loop
from jaxext.loops._scans.loop import Loop


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked settings of a loop."""

    policy: ScanCheckpointPolicy
    reverse: bool = False
    unroll: int | bool = 1
    progress: bool = False
    save_every: int = 1

    def __post_init__(self) -> None:
        if not is_count(self.save_every):
            raise ValueError(
                f"`save_every` must be a number of steps, 1 or more, got {self.save_every!r}."
            )
        if not isinstance(self.unroll, numbers.Integral) or self.unroll < 0:
            raise ValueError(
                f"`unroll` must be a number of steps, or True for all of them, got {self.unroll!r}."
            )
        for name in ("reverse", "progress"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"`{name}` must be True or False, got {getattr(self, name)!r}.")


def scan_sliced(
    f: Callable, init: PyTree, sliced: Sliced, options: Options
) -> tuple[PyTree, PyTree]:
    axis, unroll = sliced.axis, options.unroll
    # Every device runs every step, so it needs all of the scanned axis.
    pairs = zip(sliced.arrays, sliced.dims, strict=True)
    sliced = dataclasses.replace(sliced, arrays=[resharded_along(x, dim, ()) for x, dim in pairs])
    with observe():
        body = trace_body(f, init, sliced)
    output = _trees.behind(body.output, axis.name)
    whole = unroll is not False and (unroll is True or unroll == 0)  # As in `lax.scan`.
    loop = Loop(
        step=body.step,
        num_consts=len(body.consts),
        num_carry=len(body.init),
        dims=tuple(sliced.dims),
        length=axis.size,
        reverse=bool(options.reverse),
        unroll=max(axis.size if whole else int(unroll), 1),
        policy=options.policy,
        name=axis.name,
        progress=bool(options.progress),
        every=int(options.save_every),
    )
    report(loop)
    check_names(loop.policy, loop.step)
    with jax.named_scope(f"scan({loop.name})"):
        carry, ys = loop.outputs(run_loop(loop, *body.consts, *body.init, *sliced.arrays))
    return body.carry.fill(carry), output.fill(ys)


def _curry(
    f: Callable,
    body: Callable,
    axis: AxisSelector | int,
    options: Options,
    selection: Selection,
    carries: int,
) -> Callable[..., tuple[PyTree, PyTree]]:
    """Scan `body`, which calls the user's `f` with `carries` arguments before the scanned ones."""
    if not callable(f):
        raise TypeError(f"`f` must be callable, got {f!r}. The call is jx.scan(f, axis)(init, xs).")
    _trees.check_selection(selection, "is_scanned" if carries else "is_mapped")
    if isinstance(axis, int | np.integer) and not isinstance(axis, bool):
        if axis < 0:
            raise ValueError(f"`axis` is {axis}, but a number of steps cannot be negative.")
        axis = Axis("step", int(axis))
    selector = as_selector(axis)

    def scanned(init: PyTree, /, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
        sliced = _trees.slice_arguments(selector, args, kwargs, selection, f, carries)
        return scan_sliced(body, init, sliced, options)

    return scanned


def scan(
    f: Callable,
    axis: AxisSelector | int,
    *,
    remat: Remat = False,
    reverse: bool = False,
    unroll: int | bool = 1,
    is_scanned: Selection = _trees.is_named_or_shaped,
    progress: bool = False,
    save_every: int = 1,
) -> Callable[..., tuple[PyTree, PyTree]]:
    """Loop `f(carry, *args, **kwargs) -> (carry, output)` over `axis`.

    Returns a function of `(init, *args, **kwargs)`, which gives the last carry and the outputs,
    stacked with `axis` in front. A named array that has the axis is scanned wherever the axis
    lies, and an unnamed array of rank 1 or more along its first dimension. Everything else is
    passed whole.

    ```python
    total, running = jx.scan(lambda c, x: (c + x, c + x), "time")(0.0, jnp.arange(4.0))
    ```

    Args:
        f: The body.
        axis: An `Axis`, or its name if some argument gives its size. A number of steps stands
            for an axis called "step".
        remat: What to keep for the backward pass: a bool, "save_all", "offload", "nested", "full",
            "recompute", a memory budget such as "1MiB", a `ScanCheckpointPolicy` or a policy from
            `jax.checkpoint_policies`.
        reverse: Run from the last slice to the first. The outputs stay in the order of the inputs.
        unroll: How many steps to put in each round of the compiled loop, or True for all.
        is_scanned: A function of a leaf, or a bool. The leaves that it rejects are passed whole.
        progress: Show a bar on standard error, for the forward and for the backward pass.
        save_every: With k, return only `outputs[k - 1 :: k]`. The others take no memory.
    """
    options = Options(as_policy(remat), reverse, unroll, progress, save_every)
    return _curry(f, f, axis, options, is_scanned, 1)


def fold(
    f: Callable,
    axis: AxisSelector | int,
    *,
    remat: Remat = False,
    reverse: bool = False,
    unroll: int | bool = 1,
    is_scanned: Selection = _trees.is_named_or_shaped,
    progress: bool = False,
) -> Callable[..., PyTree]:
    """Like `scan`, where `f` and the loop return only the carry."""
    options = Options(as_policy(remat), reverse, unroll, progress)
    scanned = _curry(f, lambda *xs, **kw: (f(*xs, **kw), None), axis, options, is_scanned, 1)

    def folded(init: PyTree, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return scanned(init, *args, **kwargs)[0]

    return folded


def map(
    f: Callable,
    axis: AxisSelector | int,
    *,
    remat: Remat = False,
    reverse: bool = False,
    unroll: int | bool = 1,
    is_mapped: Selection = _trees.is_named_or_shaped,
    progress: bool = False,
) -> Callable[..., PyTree]:
    """Like `scan` with no carry: apply `f` to one slice at a time, and stack the results."""
    options = Options(as_policy(remat), reverse, unroll, progress)
    scanned = _curry(f, lambda _, /, *xs, **kw: (None, f(*xs, **kw)), axis, options, is_mapped, 0)

    def mapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        return scanned(None, *args, **kwargs)[1]

    return mapped
