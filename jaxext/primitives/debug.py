"""Printing from traced code."""

import functools
import string
import sys
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxext._compat import core, debug_effect
from jaxext.extend import Primitive, lower_fun
from jaxext.primitives import indexing

debug_print_p = Primitive("debug_print", multiple_results=True)


def _fields(fmt: str) -> list[str]:
    return [field for _, field, _, _ in string.Formatter().parse(fmt) if field is not None]


def render(fmt: str, values: Sequence[object]) -> str:
    """The line that `debug_print(fmt, *values)` prints."""
    shown = [_Shown(np.asarray(value)) for value in values]
    return fmt.format(*shown) if _fields(fmt) else " ".join([fmt.format(), *map(format, shown)])


class _Shown:
    """An array whose format specification applies to each element."""

    def __init__(self, array: np.ndarray) -> None:
        narrow = jnp.issubdtype(array.dtype, np.floating) and array.dtype.kind != "f"
        self.array = array.astype(np.float32) if narrow else array

    def __repr__(self) -> str:
        return str(self.array)

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self.array)
        return np.array2string(self.array, formatter={"all": lambda x: format(x.item(), spec)})


def emit(fmt: str, *values: Array) -> None:
    sys.stdout.write(render(fmt, values) + "\n")


def debug_print(fmt: str, *args: ArrayLike) -> None:
    """Print scalars and arrays: once per program or batch element, and once under `grad`.

    With `{}` placeholders, `fmt` is a format string. With none, the values follow the text.

    ```python
    jx.debug_print("total {:.1f}", jnp.arange(4.0).sum())  # total 6.0
    ```
    """
    if not isinstance(fmt, str):
        raise TypeError('debug_print: `fmt` must be a string, as in `debug_print("x", x)`.')
    if any(indexing.is_ref(arg) for arg in args):
        raise TypeError("debug_print: an argument is a ref. Load it first, as in `ref[...]`.")
    try:
        values = [jnp.asarray(arg) for arg in args]
    except (TypeError, ValueError):
        raise TypeError(
            f"debug_print: `args` must be arrays or numbers, but they are {args}. "
            "Write anything else into `fmt`."
        ) from None
    try:
        fields = _fields(fmt)
        if not all(field == "" or field.isdigit() for field in fields):
            raise ValueError("a placeholder may hold only a position and a format")
        needed = len(fields) if "" in fields else len(set(fields))
        if fields and needed != len(values):
            raise ValueError(f"it has {needed} placeholders, but got {len(values)} arguments")
        render(fmt, [np.zeros((), value.dtype) for value in values])
    except (ValueError, IndexError) as error:
        raise ValueError(
            f"debug_print: `fmt` is {fmt!r}: {error}. "
            "Write one `{}` for each argument or none at all, and `{{` for a brace."
        ) from None
    debug_print_p.bind(*values, fmt=fmt)


#: For a primitive that computes as well as prints, `rule(*args, **params)` only computes.
WITHOUT_PRINTS: dict[core.Primitive, Callable[..., Sequence[Array]]] = {}
debug_print_p.def_effectful_abstract_eval(lambda *avals, fmt: ([], {debug_effect}))


@debug_print_p.def_impl
def _impl(*values: Array, fmt: str) -> list[Array]:
    emit(fmt, *values)
    return []


def _callback(*values: Array, fmt: str) -> list[Array]:
    jax.debug.callback(functools.partial(emit, fmt), *values)
    return []


debug_print_p.def_lowering(lower_fun(_callback))
debug_print_p.def_run_once()
debug_print_p.def_accumulating_transpose(lambda cotangents, *values, fmt: None)


def _batch(size: int, values: Sequence[Array], dims: Sequence[int | None], *, fmt: str) -> object:
    def one(i: Array | int, _: None) -> None:
        pairs = zip(values, dims, strict=True)
        debug_print_p.bind(*(x if d is None else jnp.take(x, i, axis=d) for x, d in pairs), fmt=fmt)

    if size:
        lax.fori_loop(0, size, one, None)
    return [], []


debug_print_p.def_batching(_batch, always=True)
