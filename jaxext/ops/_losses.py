"""Cross-entropy, of logits in memory or of those of a linear layer."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxext.kernels import target_of
from jaxext.ops import _names
from jaxext.ops._blocks import LARGEST_TILE, Home, block_rows, even, home_of, span
from jaxext.ops._common import checked, compiled, differs, index_option, number, signed, sums, wide
from jaxext.ops._dispatch import with_names
from jaxext.ops._grid import Grid, on_grid, row_grid
from jaxext.ops._pieces import pieces_of
from jaxext.ops._products import FEWEST_ROWS, deep_product
from jaxext.primitives import cdiv, ds, load

_REGISTER_CLASSES = 2048
_ARRAY_ROWS = 2**15
#: The rows and classes of a block of logits.
_TILES = {"cache": (384, 192), "registers": (64, 64)}


class _Sums(NamedTuple):
    """Over some classes: the greatest logit, the sum of `exp(logit - top)`, the sum of the logits,
    and the label's logit if it is among them."""

    top: Array
    total: Array
    mass: Array
    found: Array


def _finite(top: Array) -> Array:
    return jnp.where(top == -np.inf, 0, top)


@dataclasses.dataclass(frozen=True)
class _Loss:
    """The classes are taken `step` at a time."""

    classes: int
    step: int
    ignored: int | None
    smoothing: float

    def columns(self, j: Array | int) -> tuple[object, Bool[Array, " step"]]:
        """The index of the classes of step `j`, and which of them exist."""
        return ds(j * self.step, self.step), span(j, self.step, self.classes)[1]

    def gather(
        self,
        logits_at: Callable[[Array | int], Float[Array, "rows step"]],
        labels: Int[Array, " rows"],
        dtype: np.dtype,
        first: Array | int,
        count: int,
    ) -> _Sums:
        """Each of `count` steps, from the `first` on, updates a running maximum and sums."""

        def update(j: Array | int, carry: _Sums) -> _Sums:
            column, exists = (x[None] for x in span(first + j, self.step, self.classes))
            logits = logits_at(first + j)
            shown = jnp.where(exists, logits, -np.inf)
            top = lax.stop_gradient(jnp.maximum(carry.top, shown.max(1)))  # It cancels out.
            shift = _finite(top)
            added = jnp.exp(shown - shift[:, None]).sum(1)
            total = carry.total * jnp.exp(carry.top - shift) + added
            found = carry.found + logits.sum(1, where=column == labels[:, None])
            return _Sums(top, total, carry.mass + logits.sum(1, where=exists), found)

        zeros = jnp.zeros(labels.shape, dtype)
        start = _Sums(zeros - np.inf, zeros, zeros, zeros)
        return lax.fori_loop(0, count, update, start) if count else start

    def of(self, sums: _Sums, labels: Int[Array, " rows"]) -> Float[Array, " rows"]:
        gap = sums.top - sums.found
        if self.smoothing:
            spread = self.smoothing * (sums.top - sums.mass / self.classes)
            gap = spread if self.smoothing == 1 else (1 - self.smoothing) * gap + spread
        is_class = (labels >= 0) & (labels < self.classes)
        loss = jnp.where(is_class, jnp.log(sums.total) + gap, np.nan)
        return jnp.where(differs(labels, self.ignored), loss, 0)

    @property
    def steps(self) -> int:
        return cdiv(self.classes, self.step)


def _loss(
    op: str, labels: Array, classes: int, step: int, ignore_index: int | None, smoothing: float
) -> _Loss:
    if not 0 <= (smoothing := number(op, "label_smoothing", smoothing)) <= 1:
        raise ValueError(f"{op}: `label_smoothing` is {smoothing}. Pass a number from 0 to 1.")
    ignored = index_option(op, "ignore_index", ignore_index, labels)
    return _Loss(classes, max(min(step, classes), 1), ignored, smoothing)


@on_grid("rows block", "rows block", out="rows block")
def _cross_entropy(
    logits: Ref, labels: Ref, out: Ref, loss: _Loss, grid: Grid, **_: object
) -> None:
    def logits_at(j: Array | int) -> Array:
        columns, exists = loss.columns(j)
        return load(logits, (slice(None), columns), mask=exists[None]).astype(out.dtype)

    label = labels[...]
    at = jnp.arange(grid.block), label
    picked = load(logits, at, mask=differs(label, loss.ignored) & (label >= 0))
    found = loss.gather(logits_at, label, out.dtype, 0, loss.steps)
    out[...] = loss.of(found._replace(found=picked.astype(out.dtype)), label)


@with_names(_names.cross_entropy)
@compiled("ignore_index", "label_smoothing")
def cross_entropy(
    logits: Float[ArrayLike, "*batch classes"],
    labels: Int[ArrayLike, "*batch"],
    *,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
) -> Float[Array, "*batch"]:
    """The loss of each example: `-log_softmax(logits)[label]`, in at least 32 bits.

    A label equal to `ignore_index` gives 0 and no gradient. Any other one outside `[0, classes)`
    gives NaN. `label_smoothing` spreads that fraction over all classes.
    """
    op = "cross_entropy"
    logits = checked(op, "logits", logits, np.floating, (..., "classes"))
    labels = checked(op, "labels", labels, np.integer, logits.shape[:-1])
    classes = logits.shape[-1]
    step = _REGISTER_CLASSES if home_of(logits) == "registers" else classes
    loss = _loss(op, labels, classes, step, ignore_index, label_smoothing)
    rows = pieces_of([logits, labels], 0, labels.ndim).in_place(classes)
    block = block_rows(logits, rows.length, classes)
    arrays = rows.split(logits), rows.split(signed(labels))
    like = sums(rows.split_shape, logits.dtype)
    return rows.join(_cross_entropy(*arrays, loss=loss, like=like, grid=row_grid(rows, block)))


@on_grid("rows block", "rows block", ":", ":", out="group rows block", num_warps=8, num_stages=2)
def _linear_sums(
    x: Ref,
    labels: Ref,
    weight: Ref,
    bias: Ref | None,
    *out: Ref,
    loss: _Loss,
    home: Home,
    grid: Grid,
    **_: object,
) -> None:
    """A program takes a block of rows and a group of classes. So the gradients of both `x` and
    `weight` have parts that different threads can compute."""

    def logits_at(j: Array | int) -> Array:
        columns, exists = loss.columns(j)
        logits = deep_product(x, weight, (slice(None), None), (columns, exists), home)
        if bias is None:
            return logits
        return logits + load(bias, columns, mask=exists).astype(wide(x.dtype))[None]

    (group,), count = grid.ids("group"), cdiv(loss.steps, grid.shape[0])
    found = loss.gather(logits_at, labels[...], wide(x.dtype), group * count, count)
    for ref, value in zip(out, found, strict=True):
        ref[...] = value


@with_names(_names.linear_cross_entropy)
@compiled("ignore_index", "label_smoothing")
def linear_cross_entropy(
    x: Float[ArrayLike, "*batch width"],
    weight: Float[ArrayLike, "width classes"],
    labels: Int[ArrayLike, "*batch"],
    bias: Float[ArrayLike, " classes"] | None = None,
    *,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
) -> Float[Array, "*batch"]:
    """`cross_entropy(x @ weight + bias, labels, ...)`, which holds a block of logits at a time."""
    op = "linear_cross_entropy"
    x = checked(op, "x", x, np.floating, (..., "width"))
    weight = checked(op, "weight", weight, np.floating, (x.shape[-1], "classes"))
    labels = checked(op, "labels", labels, np.integer, x.shape[:-1])
    classes, home, dtype = weight.shape[1], home_of(x), jnp.result_type(x, weight)
    bias = None if bias is None else checked(op, "bias", bias, np.floating, (classes,))
    work = max(labels.size * classes, weight.size)
    rows = pieces_of([x, labels], 0, labels.ndim, least=FEWEST_ROWS, work=work)
    if home == "arrays":
        block = even(rows.length, min(_ARRAY_ROWS, LARGEST_TILE // max(len(weight), 1)))
        together = block * math.prod(rows.outer[1:])  # A device may hold all pieces of later axes.
        step = even(classes, max(LARGEST_TILE // max(together, len(weight)), 1))
    else:
        block, step = _TILES[home]
        block = even(rows.length, block) if home == "cache" else max(min(block, rows.length), 1)
    loss = _loss(op, labels, classes, step, ignore_index, label_smoothing)
    groups, ids = 1, rows.split(signed(labels))
    if home != "arrays" and classes:
        groups = cdiv(loss.steps, cdiv(loss.steps, target_of(x).processors))
    grid = Grid.of(group=[groups], rows=rows.outer).in_blocks(rows.length, block)
    like = (sums((groups, *rows.split_shape), dtype),) * len(_Sums._fields)
    arrays = rows.split(x.astype(dtype)), ids, weight.astype(dtype), bias
    parts = _Sums(*_linear_sums(*arrays, loss=loss, home=home, like=like, grid=grid))
    top = lax.stop_gradient(parts.top.max(0))
    total = (parts.total * jnp.exp(lax.stop_gradient(parts.top) - _finite(top)[None])).sum(0)
    return rows.join(loss.of(_Sums(top, total, parts.mass.sum(0), parts.found.sum(0)), ids))
