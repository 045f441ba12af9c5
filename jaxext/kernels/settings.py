"""The types of a kernel's settings."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import SupportsIndex, TypedDict

from jaxtyping import PyTree

from jaxext._compiler.backends.choice import BackendName

Size = SupportsIndex
Grid = Size | Sequence[Size]
#: Triton's `num_warps` or `num_stages`, or a function of the call's arguments that gives it.
Tuning = int | Callable[..., int] | None


class Settings(TypedDict, total=False):
    """The optional keywords of `kernel`."""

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
