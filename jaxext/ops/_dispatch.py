"""Let an op take named arrays, of jaxext's or of Haliax's."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import ParamSpec, Protocol, TypeVar, cast, overload

from jaxtyping import Array, PyTree

from jaxext.axes._array import NamedArray
from jaxext.axes._axis import Axis, AxisSelection, as_selectors, describe, name_of
from jaxext.axes._named import dimension
from jaxext.axes._shapes import broadcast_to, rearrange
from jaxext.axes._trees import Label, is_named

_P = ParamSpec("_P")
_N = TypeVar("_N", bound=NamedArray)


class Op(Protocol[_P]):
    @overload
    def __call__(
        self, first: _N, /, *args: object, axis: AxisSelection | None = None, **kwargs: object
    ) -> _N: ...
    @overload
    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> Array: ...


class Call:
    """A call of an op with named arrays. Its `arguments` become plain ones, one by one."""

    def __init__(self, op: str, arguments: dict[str, PyTree], axis: AxisSelection | None) -> None:
        self.op, self.arguments = op, arguments
        self.given = () if axis is None else as_selectors(axis)

    def __getitem__(self, name: str) -> NamedArray:
        if not is_named(x := self.arguments.get(name)):
            raise TypeError(
                f"{self.op}: `{name}` has no names, but another argument has. Name it with "
                "`jx.named`, or pass plain arrays throughout."
            )
        return NamedArray(x.array, Label.of(x).names)  # pyright: ignore[reportOptionalMemberAccess]

    def has(self, name: str) -> bool:
        return is_named(self.arguments.get(name))

    def axes(self, of: str, *meanings: str, default: Sequence[Axis] = ()) -> list[Axis]:
        """The axes of an argument that `axis` names."""
        chosen = self.given or default
        if len(chosen) != len(meanings):
            raise ValueError(
                f"{self.op}: `axis` must name {' and then '.join(meanings)}, among the axes "
                f"{describe(self[of].axes)} of `{of}`."
            )
        return [self[of].axes[dimension(self[of], x)] for x in chosen]

    def others(self, name: str, *known: Axis, count: int | None = None) -> list[Axis]:
        """The axes of an argument that have none of some names. There may have to be so many."""
        rest = [x for x in self[name].axes if x.name not in map(name_of, known)]
        if count is not None and len(rest) != count:
            raise ValueError(
                f"{self.op}: `{name}` has the axes {describe(self[name].axes)}, but must have "
                f"{count} beside {describe(known)}."
            )
        return rest

    def lay_out(self, name: str, *axes: Axis, broadcasts: bool = False) -> None:
        """Make an argument plain, with exactly these axes. One that was not given stays so."""
        if self.arguments.get(name) is not None:
            try:
                x = broadcast_to(self[name], axes) if broadcasts else rearrange(self[name], axes)
            except ValueError as error:
                raise ValueError(
                    f"{self.op}: `{name}` must have the axes {describe(axes)}, but has "
                    f"{describe(self[name].axes)}."
                ) from error
            self.arguments[name] = x.array

    def count(self, name: str, like: str) -> str:
        """The name for a new axis, whose size is an argument. That may be an `Axis` instead."""
        size = self.arguments.get(name)
        if not hasattr(size, "name"):
            return like
        (axis,) = as_selectors(size)
        self.arguments[name] = cast(Axis, axis).size
        return name_of(axis)


#: It lays out the arguments, and gives the axes of the result.
Adapter = Callable[[Call], Sequence[Axis | str]]


def with_names(adapter: Adapter) -> Callable[[Callable[_P, Array]], Op[_P]]:
    def decorate(op: Callable[_P, Array]) -> Op[_P]:
        signature = inspect.signature(op)

        @functools.wraps(op)
        def call(*args: PyTree, axis: AxisSelection | None = None, **kwargs: PyTree) -> PyTree:
            first = next(filter(is_named, (*args, *kwargs.values())), None)
            if first is None:
                if axis is not None:
                    raise TypeError(f"{op.__name__}: `axis` is for named arrays, and it got none.")
                return op(*args, **kwargs)  # pyright: ignore[reportCallIssue]
            named = Call(op.__name__, dict(signature.bind(*args, **kwargs).arguments), axis)
            names, order = tuple(map(name_of, adapter(named))), Label.of(first).names
            found = NamedArray(op(**named.arguments), names)  # pyright: ignore[reportCallIssue]
            found = rearrange(found, order) if set(order) == set(names) else found
            return Label(type(first), found.axis_names).wrap(found.array)

        return cast(Op[_P], call)

    return decorate
