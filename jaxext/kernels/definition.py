"""What describes a kernel before it is traced."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxext.backends.ir.nodes import Buffer, Kernel


class Dialect(NamedTuple):
    """What a body from another library needs.

    Attributes:
        context: Is entered while the body and the index maps are traced.
        rule_for: Gives an equation's import rule, or `None` for the importer's own.
        sequential: Gives more axes to run in order, from the kernel and its scratch.
    """

    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    rule_for: Callable[[Any], Any] = lambda eqn: None
    sequential: Callable[[Kernel, Sequence[Buffer]], set[int]] = lambda kernel, scratch: set()


@dataclasses.dataclass(frozen=True)
class Definition:
    """The arguments of `kernel`."""

    body: Callable[..., Any]
    name: str
    out_shape: Any
    grid: Any
    in_specs: Any
    out_specs: Any
    scratch_shapes: Any
    aliases: Mapping[int, int]
    sequential: Any = ()
    backend: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    dialect: Dialect = Dialect()
