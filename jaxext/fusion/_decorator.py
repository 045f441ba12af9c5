"""The `fuse` decorator. The compiler is imported at the first call, to keep `import` quick."""

import functools
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, ParamSpec, Self, TypeVar, overload

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._compiler import backends
from jaxext._compiler.backends.choice import BackendName
from jaxext._jaxprs.calls import function_name
from jaxext._jaxprs.trees import Skeleton, Slot
from jaxext.fusion._advice import ChangingNumbers
from jaxext.kernels.decorator import identify
from jaxext.kernels.specs import is_hashable

_P = ParamSpec("_P")
_R = TypeVar("_R")
_SLOT, _ARRAY = Slot(), _compat.ArrayImpl


def _is_array(x: object) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSUMm"
    return isinstance(x, jax.Array | jax.Ref | _compat.core.Tracer) or _compat.is_literal_array(x)


def partition(tree: PyTree, shapes: bool = False) -> tuple[Skeleton, list[Array]]:
    """Take the arrays out of a pytree and, with `shapes`, what stands for one."""
    leaves, structure = jax.tree.flatten(tree)
    stand_ins = jax.ShapeDtypeStruct if shapes else ()
    others = [_SLOT if _is_array(x) or isinstance(x, stand_ins) else x for x in leaves]
    arrays = [x for x, other in zip(leaves, others, strict=True) if other is _SLOT]
    return Skeleton(structure, others, tuple(x is _SLOT or identify(x) for x in others)), arrays


def _apply(fn: Callable[..., _R], /, *args: object, **kwargs: object) -> _R:
    return fn(*args, **kwargs)


#: For the id of a live callable, a plain function that calls it and dies with it.
_stand_ins: dict[int, Callable] = {}


def _as_plain(fn: Callable) -> tuple[Callable, tuple[Callable, ...]]:
    """The plain function under which the traces of a callable are kept, and its first arguments.

    A module, or an object with its own `==`, is a value: it goes in as an argument, and equal ones
    share their traces. Any other callable, such as a method, may read state that changes, so as in
    `jax.jit` a new one is traced anew.
    """
    if isinstance(fn, types.FunctionType):
        return fn, ()
    is_leaf = jax.tree_util.all_leaves([fn])
    is_value = not is_leaf or type(fn).__eq__ is not object.__eq__
    is_value &= not isinstance(fn, types.MethodType | functools.partial)
    if is_value or not getattr(type(fn), "__weakrefoffset__", 0):
        return _apply, (fn,)
    if id(fn) not in _stand_ins:
        target: Callable = weakref.proxy(fn) if is_leaf else _apply

        def stand_in(*args: PyTree, **kwargs: PyTree) -> object:
            return target(*args, **kwargs)

        _stand_ins[id(fn)] = stand_in
        weakref.finalize(fn, _stand_ins.pop, id(fn))
    return _stand_ins[id(fn)], () if is_leaf else (fn,)


#: Functions whose decorator must see the fused code, each with that decorator and what it wraps.
#: An attribute would not do, as `functools.wraps` copies those to any function around.
stays_outside: weakref.WeakKeyDictionary[Callable, tuple[Callable, Callable]] = (
    weakref.WeakKeyDictionary()
)


class _Packed(NamedTuple):
    """A pytree that has leaves that are no arrays. Any other passes through `jit` as it is."""

    skeleton: Skeleton
    arrays: list[Array]


def _pack(tree: PyTree) -> PyTree:
    skeleton, arrays = partition(tree)
    return tree if len(arrays) == len(skeleton.leaves) else _Packed(skeleton, arrays)


def _unpack(x: PyTree) -> PyTree:
    return x.skeleton.fill(x.arrays) if type(x) is _Packed else x


def _call_packed(fn: Callable, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
    if args and type(args[0]) is _Packed:
        args, kwargs = _unpack(args[0])
    return _pack(fn(*args, **kwargs))


@functools.partial(_compat.weakref_lru_cache, trace_context_in_key=False)  # `jit` minds that.
def _compiled(fn: Callable, backend: BackendName | None, name: str) -> Callable:
    """The function under `jit`. The cache goes when the function does."""
    weak, numbers = weakref.ref(fn), ChangingNumbers(name)

    def run(*args: PyTree, **kwargs: PyTree) -> PyTree:
        from jaxext.fusion._primitive import call_fused

        held = weak()
        assert held
        if jax.config.jax_disable_jit:
            return held(*args, **kwargs)
        if outer := stays_outside.get(held):
            decorator, inner = outer
            return _call_packed(decorator(Fused(inner, backend)), args, kwargs)
        if args and type(args[0]) is _Packed:
            numbers.note(*_unpack(args[0]), skipped=held is _apply)
        call = functools.partial(_call_packed, held)
        return call_fused(call, (args, kwargs), name, backends.resolve(backend))

    run.__name__ = run.__qualname__ = name
    return jax.jit(run)


@jax.tree_util.register_pytree_node_class
class Fused(Generic[_P, _R]):
    """A function that `jx.fuse` made. As a pytree it holds the function, which may be a module."""

    def __init__(self, fn: Callable[_P, _R], backend: BackendName | None) -> None:
        if isinstance(fn, types.FunctionType):
            functools.update_wrapper(self, fn, updated=())
        self.__wrapped__: Callable[_P, _R] = fn
        self.__name__ = function_name(fn)
        self._backend: BackendName | None = backend
        self._jitted: Callable | None = None
        self._first: tuple[Callable, ...] = ()

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        # Most calls have only arrays, and must cost little more than they do under `jit`.
        if (compiled := self._jitted) is None:
            return self._call_slowly(args, kwargs)
        given = self._first + args
        for x in (kwargs,) if kwargs else given:
            if type(x) is not _ARRAY:
                for leaf in _compat.flatten((given, kwargs))[0]:
                    if type(leaf) is not _ARRAY:
                        return self._call_slowly(args, kwargs)
                break
        found = compiled(*given, **kwargs)
        return found if type(found) is not _Packed else _unpack(found)

    def _call_slowly(self, args: PyTree, kwargs: PyTree) -> _R:
        fn, first = _as_plain(self.__wrapped__)
        if jax.config.jax_disable_jit:
            return fn(*first, *args, **kwargs)
        own, args, compiled = args, (*first, *args), _compiled(fn, self._backend, self.__name__)
        self._first, self._jitted = first, compiled
        backends.resolve(self._backend)  # If the environment has changed, no trace is reused.
        if type(packed := _pack((args, kwargs))) is not _Packed:
            return _unpack(compiled(*args, **kwargs))
        if not is_hashable(packed.skeleton.identity):
            _refuse(self.__name__, args=own, kwargs=kwargs, fn=self.__wrapped__)
        return _unpack(compiled(packed))

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., _R]: ...

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., _R]:
        return self if instance is None else jax.tree_util.Partial(self, instance)

    def __reduce__(self) -> str | tuple[type, tuple[Callable[_P, _R], BackendName | None]]:
        """Where it has taken the name of its function, pickle finds it by that name."""
        found, name = sys.modules.get(self.__module__), str(vars(self).get("__qualname__"))
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Fused, (self.__wrapped__, self._backend))

    def __repr__(self) -> str:
        return f"<jaxext fused {self.__name__}>"

    def tree_flatten(self) -> tuple[tuple[Callable[_P, _R]], BackendName | None]:
        return (self.__wrapped__,), self._backend

    @classmethod
    def tree_unflatten(
        cls, backend: BackendName | None, children: Sequence[Callable[_P, _R]]
    ) -> Self:
        return cls(children[0], backend)


def _refuse(name: str, **arguments: PyTree) -> None:
    for label, tree in arguments.items():
        for path, x in jax.tree.leaves_with_path(tree):
            if not _is_array(x) and not is_hashable(identify(x)):
                raise TypeError(
                    f"{name}: `{label}{jax.tree_util.keystr(path)}` is a {type(x).__name__}. It is "
                    "not an array, so it is static, and must be hashable. Make it so, register its "
                    "class as a pytree, or close over it."
                )


@overload
def fuse(fn: Callable[_P, _R], /, *, backend: BackendName | None = None) -> Fused[_P, _R]: ...
@overload
def fuse(
    fn: None = None, /, *, backend: BackendName | None = None
) -> Callable[[Callable[_P, _R]], Fused[_P, _R]]: ...


def fuse(
    fn: Callable[_P, _R] | None = None, /, *, backend: BackendName | None = None
) -> Fused[_P, _R] | Callable[[Callable[_P, _R]], Fused[_P, _R]]:
    """Make plain JAX code fast on a CPU. It is a decorator or a plain call.

    It compiles the loops and the other regions where jaxext is faster than XLA, and leaves the rest
    to XLA. Results are the same up to rounding. Every transformation works on either side of it,
    and reverse mode also goes through `lax.while_loop`. `jx.explain` shows what it chose.

    ```python
    @jx.fuse
    def decay(x, rate):
        return jax.lax.fori_loop(0, 1000, lambda _, x: x - rate * jnp.sin(x), x)

    jax.grad(lambda rate: decay(jnp.ones(64), rate).sum())(jnp.float32(1e-3))
    ```

    Args:
        fn: Any function that `jax.jit` takes, a method or an Equinox module. Arguments that are not
            arrays are static, so each new Python number compiles it again.
        backend: `"cpu"` and `"triton"` compile the regions, `"debug"` interprets them, and `"xla"`
            leaves everything to XLA. With `None`, see `use_backend`.
    """
    backends.check_name("fuse: `backend`", backend)
    if fn is None:
        return lambda fn: fuse(fn, backend=backend)
    if not callable(fn):
        raise TypeError(f"fuse: `fn` must be a function, but it is {fn!r}. Options go by keyword.")
    return Fused(fn, backend)
