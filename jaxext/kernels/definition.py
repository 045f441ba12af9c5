"""What describes a kernel before it is traced."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxtyping import PyTree

from jaxext._compat import Eqn
from jaxext._compiler.backends.choice import BackendName
from jaxext._compiler.ir.nodes import Buffer, KernelIR


class Dialect:
    """The hooks for a body that was written for another library."""

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        """The context in which the body and the index maps are traced."""
        return contextlib.nullcontext()

    def rule_for(self, eqn: Eqn) -> Callable[..., Sequence[Any]] | None:
        """An equation's import rule, or `None` for the importer's own."""
        return None

    def sequential(self, kernel: KernelIR, scratch: Sequence[Buffer]) -> set[int]:
        """More axes of the grid that run in order, and along which the scratch lives on."""
        return set()


@dataclasses.dataclass(frozen=True)
class Definition:
    """The arguments of `kernel`. A pickled kernel holds one, so a new field needs a default."""

    body: Callable[..., object]
    name: str
    out_shape: PyTree
    grid: Any
    in_specs: PyTree
    out_specs: PyTree
    scratch_shapes: PyTree
    aliases: Mapping[int, int]
    sequential: Any = ()
    backend: BackendName | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    dialect: Dialect = dataclasses.field(default_factory=Dialect)
    independent: bool = False
    out_fill: PyTree = None
