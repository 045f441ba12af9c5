"""The `kernel` decorator. The compiler is imported at the first call, to keep `import` quick."""

import dataclasses
import decimal
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex, TypedDict, Unpack, overload

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._compat import AbstractRef, TransformedRef, core
from jaxext._compiler import backends
from jaxext._compiler.backends.choice import BackendName
from jaxext.kernels.definition import Definition
from jaxext.kernels.specs import is_hashable
from jaxext.primitives.indexing import is_ref

Grid = SupportsIndex | Sequence[SupportsIndex]
#: Triton's `num_warps` or `num_stages`, or a function of the call's arguments that gives it.
Tuning = int | Callable[..., int] | None


class Kernel:
    """A function that `jx.kernel` made. Its keyword arguments are static."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.body, updated=())
        del self.__wrapped__  # pyright: ignore[reportAttributeAccessIssue]
        self.__name__ = definition.name
        self._definition = definition

    def __call__(self, /, *args: object, **static: object) -> PyTree:
        leaves, tree = jax.tree.flatten(args, _is_view)
        if any(isinstance(x, TransformedRef | jax.ShapeDtypeStruct) for x in leaves):
            _check_arguments(self.__name__, args)
        try:
            types = tuple(map(jax.typeof, leaves))
        except TypeError:
            _check_arguments(self.__name__, args)
            raise
        backend = backends.resolve(self._definition.backend)  # It reads the environment.
        keywords = _Keywords((identify(static), backend), static)
        staged = (_cached_stage if is_hashable(keywords) else _stage)(self, tree, types, keywords)
        if staged.has_refs:
            refs = [id(x) for x in (*staged.consts, *leaves) if is_ref(x)]
            if len(set(refs)) < len(refs):  # `jit` takes no ref twice.
                from jaxext.kernels._launch import run

                return run(self._definition, args, static)
        function = staged.function(not core.trace_state_clean())
        return staged.results.unflatten(function(*staged.consts, *leaves))

    def source(self, /, *args: PyTree, backend: BackendName | None = None, **static: object) -> str:
        """The code that a back end generates for these arguments, or for their shapes."""
        from jaxext.kernels._launch import trace_call

        _check_arguments(self.__name__, args, shapes=True)
        backend = backends.resolve(backend or self._definition.backend)
        definition, found = dataclasses.replace(self._definition, backend=backend), []
        jax.make_jaxpr(lambda *args: found.append(trace_call(definition, args, static)[0]))(*args)
        return backends.source(found[0].order.kernel)

    def __repr__(self) -> str:
        return f"<jaxext kernel {self._definition.name}>"


@dataclasses.dataclass(frozen=True)
class _Keywords:
    identity: Hashable
    values: Mapping[str, Any] = dataclasses.field(compare=False)


def identify(x: object) -> Hashable:
    """A key for a static value that, unlike `==`, tells 1 from 1.0 and 0.0 from -0.0."""
    if isinstance(x, np.generic | np.ndarray):
        return type(x), x.dtype, x.shape, x.tobytes()
    if isinstance(x, float | complex | decimal.Decimal):
        return type(x), repr(x)
    if type(x) is dict:
        return dict, identify(list(x.items()))
    if isinstance(x, tuple | list | frozenset):
        return type(x), tuple(map(identify, x))
    compares_fields = type(x).__eq__ is not object.__eq__
    if dataclasses.is_dataclass(x) and not isinstance(x, type) and compares_fields:
        # Its own `==` may look at more than the fields, so it stays in the key.
        fields = [getattr(x, field.name, None) for field in dataclasses.fields(x) if field.compare]
        return type(x), x, identify(fields)
    return type(x), x


class _Staged(NamedTuple):
    """A traced call. `function(traced)` takes `consts`, and then the arguments' leaves."""

    function: Callable[[bool], Callable]
    consts: Sequence[Any]
    results: Any
    has_refs: bool


def _stage(kernel: Kernel, tree: PyTree, types: Sequence[object], keywords: _Keywords) -> _Staged:
    from jaxext.kernels import _reuse
    from jaxext.kernels._launch import run

    definition, results = kernel._definition, []
    for key, value in keywords.values.items():
        if any(isinstance(x, jax.Array) or is_ref(x) for x in jax.tree.leaves(value)):
            raise TypeError(
                f"{definition.name}: the keyword `{key}` is static, so pass its array by position."
            )

    def flat(*leaves: Array) -> list[Array]:
        out, structure = jax.tree.flatten(run(definition, tree.unflatten(leaves), keywords.values))
        results.append(structure)
        return out

    flat.__name__ = flat.__qualname__ = definition.name
    # JAX would take one type object in two places for one ref that is passed twice.
    closed = jax.make_jaxpr(flat)(*(t.update() if isinstance(t, AbstractRef) else t for t in types))
    jaxpr = _compat.without_constants(closed)
    is_debug = backends.resolve(definition.backend) == "debug"

    @functools.cache
    def function(traced: bool) -> Callable:
        if is_debug:  # It raises a plain Python error only outside `jit`.
            return functools.partial(core.eval_jaxpr, jaxpr, ())
        return _reuse.function_of(definition.name, jaxpr, traced)

    has_refs = any(isinstance(var.aval, AbstractRef) for var in jaxpr.invars)
    return _Staged(function, closed.consts, results[0], has_refs)


_cached_stage = _compat.weakref_lru_cache(_stage)


def _is_view(x: object) -> bool:
    return isinstance(x, TransformedRef)


def _check_arguments(name: str, args: PyTree, shapes: bool = False) -> None:
    for path, x in jax.tree.leaves_with_path(args, _is_view):
        where = f"`args{jax.tree_util.keystr(path)}`"
        if _is_view(x):
            raise TypeError(f"{name}: {where} is a view. Pass the whole ref, with a `BlockSpec`.")
        if isinstance(x, jax.ShapeDtypeStruct) and not shapes:
            raise TypeError(f"{name}: {where} is {x!r}, not an array. Use `jax.eval_shape`.")
        try:
            jax.typeof(x)
        except TypeError:
            raise TypeError(
                f"{name}: {where} is {x!r}, which is not an array. "
                "Pass it as a keyword, which is static."
            ) from None


def name_of(argument: str, body: Callable, name: str | None) -> str:
    """A kernel's name, after a check that its body is a function."""
    if not callable(body):
        raise TypeError(f"{argument} must be a function of refs, but it is {body!r}.")
    return str(name or getattr(getattr(body, "func", body), "__name__", "kernel"))


class Settings(TypedDict, total=False):
    """The optional keywords of `kernel`, for its overloads."""

    out_fill: PyTree
    grid: Grid | Callable[..., Grid]
    in_specs: PyTree
    out_specs: PyTree
    scratch_shapes: PyTree
    input_output_aliases: Mapping[int, int] | None
    sequential: int | Iterable[int]
    independent: bool
    backend: BackendName | None
    name: str | None
    num_warps: Tuning
    num_stages: Tuning


@overload
def kernel(
    body: Callable[..., None], /, *, out_shape: PyTree, **settings: Unpack[Settings]
) -> Kernel: ...
@overload
def kernel(
    body: None = None, /, *, out_shape: PyTree, **settings: Unpack[Settings]
) -> Callable[[Callable[..., None]], Kernel]: ...


def kernel(  # pyright: ignore[reportInconsistentOverload]
    body: Callable[..., None] | None = None,
    /,
    *,
    out_shape: PyTree,
    out_fill: PyTree = None,
    grid: Grid | Callable[..., Grid] = (),
    in_specs: PyTree = None,
    out_specs: PyTree = None,
    scratch_shapes: PyTree = (),
    input_output_aliases: Mapping[int, int] | None = None,
    sequential: int | Iterable[int] = (),
    independent: bool = False,
    backend: BackendName | None = None,
    name: str | None = None,
    num_warps: Tuning = None,
    num_stages: Tuning = None,
) -> Kernel | Callable[[Callable[..., None]], Kernel]:
    """Make a function of arrays from a body that works on refs. It is a decorator or a plain call.

    The body runs once for each point of the grid, with refs for the inputs, then the outputs, then
    the scratch. The result is that of running these programs one at a time, in the grid's order,
    but for the order of atomics. They run at once wherever that gives the same result. Every JAX
    transformation works on the function.

    ```python
    @jx.kernel(out_shape=lambda x: x, grid=lambda x: jx.cdiv(len(x), 128))
    def cube(x, out):
        lane = jx.program_id(0) * 128 + jnp.arange(128)
        live = lane < x.shape[0]
        jx.store(out, lane, jx.load(x, lane, mask=live) ** 3, mask=live)

    jax.grad(lambda x: cube(x).sum())(jnp.arange(4.0))  # [0, 3, 12, 27]
    ```

    Args:
        out_shape: A pytree of anything with a shape and a dtype. A tuple or list gives the body
            one parameter for each item.
        out_fill: The scalar that an output starts as, such as `-jnp.inf` for `atomic_max`, or
            `None` for zeros. One may stand for a whole pytree of `out_shape`.
        grid: The number of programs along each axis. One may be a traced integer.
        in_specs: A `BlockSpec`, or `None` for the whole array, for each argument.
        out_specs: The same for each output.
        scratch_shapes: Like `out_shape`, for refs that are each program's own.
        input_output_aliases: `{i: o}` starts output `o` as a copy of input `i`.
        sequential: The grid axes that run in order. Scratch lives on along them. An axis that the
            `index_map` of a plainly written output ignores is sequential too.
        independent: A promise that programs share a written cell only through atomics, a lock or a
            sequential axis, so that they may run at once with no proof. `debug` checks it.
        backend: `"cpu"`, `"xla"`, `"triton"` or `"debug"`. With `None`, see `use_backend`.
        name: The name in messages and generated code.
        num_warps: Triton's warps for each program. The other back ends ignore it.
        num_stages: Triton's pipeline depth. The other back ends ignore it.

    `out_shape`, `out_fill`, `grid`, the specs, `scratch_shapes`, `num_warps` and `num_stages` may
    be functions of the call's arguments. Its keywords are static, and go to them and to the body.
    """
    backends.check_name("kernel: `backend`", backend)
    aliases = {} if input_output_aliases is None else input_output_aliases
    if not isinstance(aliases, Mapping):
        raise TypeError(
            f"kernel: `input_output_aliases` is {aliases!r}. Pass a dict from the position of an "
            "input to that of an output, such as `{0: 0}`."
        )
    if not isinstance(independent, bool | np.bool_):
        raise TypeError(
            f"kernel: `independent` is {independent!r}, but must be True or False. To run some "
            "axes of the grid in order and promise the rest, list those in `sequential`."
        )

    def decorate(body: Callable[..., None]) -> Kernel:
        label = name_of("kernel: `body`", body, name)
        settings = out_shape, grid, in_specs, out_specs, scratch_shapes, dict(aliases)
        options = {"num_warps": num_warps, "num_stages": num_stages}
        definition = Definition(body, label, *settings, sequential, backend, options)
        return Kernel(dataclasses.replace(definition, independent=independent, out_fill=out_fill))

    return decorate if body is None else decorate(body)
