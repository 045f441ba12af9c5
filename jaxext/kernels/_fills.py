"""The checks of `out_fill`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxext._compat import core
from jaxext._compiler.ir.primitive import is_key
from jaxext.primitives._rules import KINDS, kind_of
from jaxext.primitives.indexing import is_ref


def _converted(number: np.ndarray, dtype: DTypeLike) -> np.ndarray | None:
    """A number in another dtype, if no more than its rounding is lost."""
    if jnp.iscomplexobj(number) and not jnp.issubdtype(dtype, np.complexfloating):
        return None
    if number.dtype == object:  # A Python integer of more than 64 bits.
        number = np.asarray(float(number.item()))
    with np.errstate(all="ignore"):
        result = number.astype(dtype)
    if jnp.issubdtype(dtype, np.inexact):
        before, after = number.astype(complex), result.astype(complex)
        is_kept = np.isfinite(before) == np.isfinite(after) and np.isnan(before) == np.isnan(after)
    else:
        is_kept = result.item() == number.item()
    return result if is_kept else None


def check_fill(name: str, output: str, fill: Any, dtype: DTypeLike) -> Array | np.ndarray | None:
    """The scalar that an output starts as, or `None` if that is the zero it has anyway."""
    where = f"{name}: `out_fill` for `{output}`"
    if is_key(dtype):
        raise TypeError(f"{where} cannot be used, as that holds PRNG keys. Give `None` for it.")
    is_array = isinstance(fill, jax.Array | np.ndarray | np.generic) and not is_ref(fill)
    is_numeric = is_array and any(jnp.issubdtype(fill.dtype, kind) for kind in KINDS)
    if not is_numeric and not isinstance(fill, bool | int | float | complex):
        raise TypeError(f"{where} is {fill!r}. Give a number, or `None` for zeros.")
    if np.shape(fill):
        raise ValueError(
            f"{where} has the shape {np.shape(fill)}, but must be a scalar. To start from an "
            "array, pass it as an argument and use `input_output_aliases`."
        )
    if isinstance(fill, core.Tracer):
        if kind_of(fill.dtype) > kind_of(dtype):
            raise TypeError(f"{where} is {fill.dtype}, but the output is {dtype}. Cast it first.")
        return jax.lax.convert_element_type(fill, dtype)
    if (scalar := _converted(np.asarray(fill), dtype)) is None:
        limits = "iinfo" if jnp.issubdtype(dtype, np.integer) else "finfo"
        advice = f"For the least or the greatest value, use `jnp.{limits}(dtype).min` or `.max`."
        advice = "Give True or False." if dtype == np.bool_ else advice
        raise ValueError(f"{where} is {fill!r}, which {dtype} cannot hold. {advice}")
    return scalar if any(scalar.tobytes()) else None
