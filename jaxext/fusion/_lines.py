"""Find the user's own line for an equation, which may lie deep inside a library."""

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr
from jaxext._compiler.ir.source import UNKNOWN_LINE, is_own_line, source_line
from jaxext._jaxprs.tracing import body_of


class OwnLines:
    """JAX ends a traceback at the nearest `jit`, so the rest is in the equations around it.

    Planning copies equations and keeps their tracebacks, so those are what it knows them by.
    """

    def __init__(self, whole: Jaxpr, caller: str) -> None:
        self.caller = caller
        self._chains: dict[int, tuple[Eqn, ...]] = {}
        self._visit(whole, (), set())

    def _visit(self, jaxpr: Jaxpr, around: tuple[Eqn, ...], seen: set[int]) -> None:
        if id(jaxpr) not in seen:
            seen.add(id(jaxpr))
            for eqn in body_of(jaxpr).eqns:
                self._chains.setdefault(id(eqn.source_info.traceback), around)
                for inner in _compat.inner_jaxprs(eqn):
                    self._visit(inner, (*around, eqn), seen)

    def of(self, eqn: Eqn) -> str:
        chain = [*self._chains.get(id(eqn.source_info.traceback), ()), eqn]
        lines = [source_line(x.source_info.traceback) for x in reversed(chain)]
        inner = (x for jaxpr in _compat.inner_jaxprs(eqn) for x in body_of(jaxpr).eqns)
        if lines[0] == UNKNOWN_LINE:  # A transformation has made it anew, but not its body.
            lines[:1] = (source_line(x.source_info.traceback) for x in inner)
        lines.append(self.caller)
        known = (x for x in lines if x != UNKNOWN_LINE)
        return next(filter(is_own_line, lines), next(known, UNKNOWN_LINE))
