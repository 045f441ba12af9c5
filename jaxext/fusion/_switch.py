"""`fuse_all`, which treats each program that JAX lowers for a CPU as fused code.

The compiler is imported only when a program might gain from it.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from jaxext import _compat
from jaxext._compat import Jaxpr, Lowered
from jaxext._compiler import backends
from jaxext._compiler.backends.choice import Scope, fusing
from jaxext._jaxprs.calls import LOOP_BODIES

if TYPE_CHECKING:
    from jaxext.fusion._explain import Explanation

#: Code with no loop that makes fewer elements would never repay the time to compile a kernel.
_LEAST_ELEMENTS = 2**17
_lock = threading.Lock()
#: For each switch that keeps a report, what it has found of each program.
_reports: list[list["Explanation"]] = []


def _might_gain(jaxpr: Jaxpr) -> bool:
    count = elements = 0
    for eqn in _compat.equations(jaxpr):
        if eqn.primitive.name in LOOP_BODIES:
            return True
        count += 1
        elements += sum(math.prod(getattr(x.aval, "shape", ())) for x in eqn.outvars)
    return count > 1 and elements >= _LEAST_ELEMENTS


def _lower(lower: Callable[[Jaxpr], Lowered], jaxpr: Jaxpr) -> Lowered:
    if fusing.value != "all" or not _might_gain(jaxpr):
        return lower(jaxpr)
    from jaxext.fusion import _faults, _joining, _lowering, _primitive  # noqa: F401  Its rules.

    name, failure = _compat.open_jaxpr(jaxpr)[0].debug_info.func_name, None
    try:
        marked = _lowering.as_fused(_joining.joined(jaxpr), name, backends.resolve(None))
        found = lower(marked)
    except Exception as error:
        marked, found, failure = jaxpr, None, error
    if found is None:
        found = lower(jaxpr)  # If the program is at fault, this raises JAX's own error.
    faults = [_faults.fault(f"`{name}`", _faults.current_line(), failure)] if failure else []
    if _reports:
        from jaxext.fusion._explain import explain_lowered

        explanation = explain_lowered(marked, found, faults)
        for report in _reports:
            report.append(explanation)
    return found


@functools.cache
def _install() -> None:
    _compat.intercept_cpu_programs(_lower)


class Switch:
    """What `fuse_all` gives. As a context, it puts back the setting that came before."""

    def __init__(self, on: bool, report: bool) -> None:
        self._found: list[Explanation] | None = [] if report else None
        with _lock:
            if on:
                _install()
            self._before: tuple[Scope, list[list[Explanation]]] = fusing.get_global(), [*_reports]
            fusing.set_global("all" if on else "marked")
            if not on:
                _reports.clear()
            elif self._found is not None:
                _reports.append(self._found)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            fusing.set_global(self._before[0])
            _reports[:] = self._before[1]

    def __repr__(self) -> str:
        return f"<jaxext: fuse_all is {'on' if fusing.get_global() == 'all' else 'off'}>"

    def report(self) -> "Explanation":
        """What was compiled under this switch, and what was not."""
        from jaxext.fusion._explain import combined

        if self._found is None:
            raise ValueError("report: this switch keeps none. Use `jx.fuse_all(report=True)`.")
        return combined(self._found)


def fuse_all(on: bool = True, /, *, report: bool = False) -> Switch:
    """Treat all that JAX compiles for a CPU as `jx.fuse` would, from now on and in every thread.

    That takes in any library's `jit`, a bare `lax.scan`, `pmap` and `shard_map`. Tracing does not
    change. What was compiled with the switch off is not reused with it on, nor the other way round.

    ```python
    with jx.fuse_all(report=True) as switch:  # With no `with`, it stays on.
        jax.lax.fori_loop(0, 1000, lambda _, x: x - 1e-3 * jnp.sin(x), jnp.ones(4096))
    print(switch.report())
    ```

    Args:
        on: `False` turns it off.
        report: Whether to note what is compiled and what is not. That slows compiling a little.
    """
    if not isinstance(on, bool):
        advice = "For one function, use `jx.fuse`." if callable(on) else "Options go by keyword."
        raise TypeError(f"fuse_all: `on` must be True or False, but it is {on!r}. {advice}")
    return Switch(on, report)
