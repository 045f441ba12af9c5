"""Linear algebra as calls of jaxlib's own LAPACK routines, so that signs and pivots are XLA's.

A routine takes matrices by columns, and a complex number as a pair of real ones. Its operands and
results are laid out so here, which leaves a back end nothing to do but call it for each matrix.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Params, core, mlir
from jaxext._compiler.ir.types import Shape

#: The shape of one matrix or vector of a batch, and the name of its dtype.
Item = tuple[Shape, str]
_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_COMPLEX_NAMES = {"syevd": "heevd", "sytrd": "hetrd", "orgqr": "ungqr", "ormqr": "unmqr"}
#: How many times as long as a product of the same size a routine takes, roughly.
_EFFORT = {"syevd": 20, "gesdd": 35, "gesvd": 70, "geev": 130, "geqp3": 8, "geqrf": 4, "gtsv": 14}
#: The routines for the primitives whose time `terms` cannot tell from their own names.
USUAL_ROUTINES = {
    "eig": "geev",
    "eigh": "syevd",
    "qr": "geqp3",
    "svd": "gesdd",
    "triangular_solve": "trsm",
    "tridiagonal_solve": "gtsv",
}
#: These have their fixed cost for each matrix of a batch.
_ITERATIVE = "syevd", "gesdd", "gesvd", "geev"
_INFO: Item = (), "int32"


class LapackRoutine(NamedTuple):
    """A call of an FFI target on one item of a batch. An attribute is a flag or a letter."""

    target: str
    operands: tuple[Item, ...]
    results: tuple[Item, ...]
    attributes: tuple[tuple[str, bool | str], ...]

    @property
    def only_reads(self) -> bool:
        """Whether it leaves its operands alone. `ormqr` changes one for a while."""
        return "mqr" not in self.target

    @property
    def terms(self) -> int:
        name = self.target.split("_")[1]
        return terms(name[1:], [shape for shape, _ in self.operands], name[0] in "cz")

    def with_shapes(self, change: Callable[[Shape], Shape]) -> "LapackRoutine":
        operands, results = (
            tuple((change(shape), dtype) for shape, dtype in items)
            for items in (self.operands, self.results)
        )
        return self._replace(operands=operands, results=results)


def terms(name: str, shapes: Sequence[Shape], is_complex: bool, count: int = 1) -> int:
    """About the multiplications of a product that takes as long as a call on so many items."""
    name = name.replace("heevd", "syevd")
    effort = _EFFORT.get(name, 2) * (4 if is_complex else 1)
    cells, depth = max(map(math.prod, shapes)), 0 if name == "gtsv" else min(shapes[0])
    if name == "trsm":
        return effort * (count * (math.prod(shapes[1]) * (depth + 64) + 8 * cells) + 2000)
    # Small matrices are far from the speed of a product, and each call has a fixed cost.
    calls, slack = (count, 200) if name in _ITERATIVE else (1, 64)
    return effort * (count * cells * (depth + slack) + 2000 * calls)


def gives_signs(name: str, params: Params) -> bool:
    """Whether a primitive of fused code gives vectors that must have LAPACK's signs."""
    has_vectors = name == "eigh" or (name == "svd" and params["compute_uv"])
    return has_vectors and not params.get("any_signs")


def _stored_type(batch: Shape, item: Item) -> core.ShapedArray:
    shape, dtype = item[0][::-1], np.dtype(item[1])
    if dtype.kind == "c":
        shape, dtype = (*shape, 2), np.finfo(dtype).dtype
    return core.ShapedArray((*batch, *shape), dtype)


def _stored(x: Array, batch: int) -> Array:
    x = x.mT if x.ndim == batch + 2 else x
    return jnp.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x


def _restored(x: Array, item: Item) -> Array:
    x = lax.complex(x[..., 0], x[..., 1]) if np.dtype(item[1]).kind == "c" else x
    return x.mT if len(item[0]) == 2 else x


def _types(
    *avals: core.ShapedArray, routine: LapackRoutine, batch: int, **_: object
) -> Sequence[object]:
    return [_stored_type(avals[0].shape[:batch], item) for item in routine.results]


def _on_xla(*stored: Array, routine: LapackRoutine, batch: int, **_: object) -> list[Array]:
    def layouts(items: Sequence[Item]) -> list[list[int]]:
        return [[*range(batch), *reversed(range(batch, batch + len(x)))] for x, _ in items]

    _compat.lapack_handler(routine.target)  # It loads the library.
    shapes = [jax.ShapeDtypeStruct(stored[0].shape[:batch] + x, t) for x, t in routine.results]
    call = jax.ffi.ffi_call(
        routine.target,
        shapes,
        input_layouts=layouts(routine.operands),
        output_layouts=layouts(routine.results),
    )
    attributes = {k: x if isinstance(x, bool) else np.uint8(ord(x)) for k, x in routine.attributes}
    found = call(*map(_restored, stored, routine.operands), **attributes)
    return [_stored(x, batch) for x in found]


#: The first `batch` axes of its operands and results number the items.
lapack_p = core.Primitive("lapack")
lapack_p.multiple_results = True
lapack_p.def_abstract_eval(_types)
lapack_p.def_impl(_on_xla)
mlir.register_lowering(lapack_p, mlir.lower_fun(_on_xla))


def _item(x: Array, rank: int = 2) -> Item:
    return x.shape[x.ndim - rank :], x.dtype.name


def _call(
    name: str, batch: int, operands: Sequence[Array], results: Sequence[Item], **flags: bool | str
) -> list[Array]:
    dtype = operands[0].dtype
    if dtype.name not in _PREFIXES or not all(x.size for x in operands):
        raise NotImplementedError("LAPACK takes no empty matrix, and only 32 and 64 bits")
    name = _COMPLEX_NAMES.get(name, name) if dtype.kind == "c" else name
    target = f"lapack_{_PREFIXES[dtype.name]}{name}_ffi"
    items = tuple(_item(x, x.ndim - batch) for x in operands)
    routine = LapackRoutine(target, items, tuple(results), tuple(sorted(flags.items())))
    found = lapack_p.bind(*(_stored(x, batch) for x in operands), routine=routine, batch=batch)
    return list(map(_restored, found, results))


def _unless_failed(is_fine: Array, *results: Array) -> list[Array]:
    def checked(x: Array) -> Array:
        nan = complex(np.nan, np.nan) if x.dtype.kind == "c" else np.nan
        return jnp.where(jnp.expand_dims(is_fine, range(is_fine.ndim, x.ndim)), x, nan)

    return list(map(checked, results))


def _real(a: Array) -> str:
    return jnp.finfo(a.dtype).dtype.name


def _check_all_wanted(a: Array, subset_by_index: object = None, **_: object) -> None:
    if subset_by_index not in (None, (0, min(a.shape[-2:]))):
        raise NotImplementedError("it takes no `subset_by_index`")


def cholesky(a: Array, **_: object) -> list[Array]:
    factor, info = _call("potrf", a.ndim - 2, [a], [_item(a), _INFO], uplo="L")
    return _unless_failed(info == 0, factor)


def triangular_solve(a: Array, b: Array, *, left_side: bool, lower: bool, **flags: bool) -> Array:
    transposition = "N"
    if flags["transpose_a"]:
        transposition = "C" if flags["conjugate_a"] else "T"
    elif flags["conjugate_a"]:
        a = a.conj()
    side, uplo, diag = "RL"[left_side], "UL"[lower], "NU"[flags["unit_diagonal"]]
    letters = {"side": side, "uplo": uplo, "trans_x": transposition, "diag": diag}
    return _call("trsm", a.ndim - 2, [a, b], [_item(b)], **letters)[0]


def lu(a: Array, **_: object) -> list[Array]:
    swaps = (min(a.shape[-2:]),), "int32"
    factors, pivots, info = _call("getrf", a.ndim - 2, [a], [_item(a), swaps, _INFO])
    order = lax.linalg.lu_pivots_to_permutation(pivots - 1, a.shape[-2])
    return [*_unless_failed(info >= 0, factors), pivots - 1, order]


def geqrf(a: Array, **_: object) -> list[Array]:
    return _call("geqrf", a.ndim - 2, [a], [_item(a), ((min(a.shape[-2:]),), a.dtype.name)])


def geqp3(a: Array, order: Array, **_: object) -> list[Array]:
    results = _item(a), _item(order, 1), ((min(a.shape[-2:]),), a.dtype.name)
    return _call("geqp3", a.ndim - 2, [a, order], results)


def householder_product(a: Array, taus: Array, **_: object) -> Array:
    return _call("orgqr", a.ndim - 2, [a, taus], [_item(a)])[0]


def ormqr(a: Array, taus: Array, c: Array, *, left: bool, transpose: bool, **_: object) -> Array:
    flags = {"left": bool(left), "transpose": bool(transpose)}
    return _call("ormqr", a.ndim - 2, [a, taus, c], [_item(c)], **flags)[0]


def eigh(a: Array, *, lower: bool, algorithm: object = None, **params: object) -> list[Array]:
    _check_all_wanted(a, **params)
    if getattr(algorithm, "name", "QR") != "QR":
        raise NotImplementedError("it takes only the default algorithm")
    results = _item(a), (a.shape[-1:], _real(a)), _INFO
    v, w, info = _call("syevd", a.ndim - 2, [a], results, mode="V", uplo="UL"[lower])
    return _unless_failed(info == 0, v, w)


def eig(a: Array, *, implementation: object = None, **params: object) -> list[Array]:
    if getattr(implementation, "name", "LAPACK") != "LAPACK":
        raise NotImplementedError("it takes only LAPACK's implementation")
    wanted = [bool(params[f"compute_{side}_eigenvectors"]) for side in ("left", "right")]
    values = [(a.shape[-1:], a.dtype.name)] * (1 if a.dtype.kind == "c" else 2)
    vectors = a.shape[-2:], np.result_type(a.dtype, np.complex64).name
    letters = {"compute_left": "NV"[wanted[0]], "compute_right": "NV"[wanted[1]]}
    results = [*values, vectors, vectors, _INFO]
    *w, left, right, info = _call("geev", a.ndim - 2, [a], results, **letters)
    chosen = (x for x, is_wanted in zip((left, right), wanted, strict=True) if is_wanted)
    return _unless_failed(info == 0, lax.complex(*w) if len(w) == 2 else w[0], *chosen)


def svd(a: Array, *, full_matrices: bool, compute_uv: bool, **params: object) -> list[Array]:
    _check_all_wanted(a, **params)
    names = {"DEFAULT": "gesdd", "DIVIDE_AND_CONQUER": "gesdd", "QR": "gesvd"}
    if not (name := names.get(getattr(params.get("algorithm"), "name", "DEFAULT"))):
        raise NotImplementedError("LAPACK lacks that algorithm")
    (m, n), k, dtype = a.shape[-2:], min(a.shape[-2:]), a.dtype.name
    shapes = ((m, m), (n, n)) if full_matrices else ((m, k), (k, n))
    results = _item(a), ((k,), _real(a)), *((shape, dtype) for shape in shapes), _INFO
    mode = "SA"[full_matrices] if compute_uv else "N"
    _a, s, u, vt, info = _call(name, a.ndim - 2, [a], results, mode=mode)
    return _unless_failed(info == 0, s, u, vt)[: 3 if compute_uv else 1]


def tridiagonal_solve(*operands: Array, perturb_singular: bool = False, **_: object) -> list[Array]:
    if perturb_singular:
        raise NotImplementedError("it does not perturb a singular matrix")
    batch = operands[0].ndim - 1
    results = [*(_item(x, x.ndim - batch) for x in operands), _INFO]
    *_diagonals, x, info = _call("gtsv", batch, operands, results)
    return _unless_failed(info == 0, x)


ROUTINES: dict[str, Callable] = {
    fn.__name__: fn
    for fn in (
        *(cholesky, eig, eigh, geqp3, geqrf, householder_product),
        *(lu, ormqr, svd, triangular_solve, tridiagonal_solve),
    )
}
