"""The loops of a long sum.

A term that is added to a large total loses its low bits, and the losses pile up. So a total takes
one run of terms, and the totals of the runs are summed in the same way. The error then grows with
the logarithm of the length.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence

from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, Variable, index


@dataclasses.dataclass(frozen=True)
class Totals:
    """Variables that loops accumulate into, `run` terms at a time, or all at once if it is None."""

    f: Function
    variables: Collection[Variable]
    run: int | None

    def times(self, count: int, body: Callable[[Reg], object], terms: int = 1) -> None:
        """A loop, each turn of which adds up to so many `terms` to each variable."""
        f, run = self.f, self.run
        if run is None or count <= 1 or count * terms <= run:
            f.times(count, body)
            return
        turns = max(run // terms, 1)

        def one_run(number: Reg) -> None:
            earlier = [variable.get() for variable in self.variables]
            for variable in self.variables:
                variable.set(variable.like._replace(text="zeroinitializer"))
            start = f.scale(number, turns)
            if count % turns:
                stop = f.intrinsic("smin", f.add(start, index(turns)), index(count))
                f.between(start, stop, body)
            else:
                f.times(turns, lambda i: body(f.add(start, i)))
            for variable, total in zip(self.variables, earlier, strict=True):
                variable.set(f.binary("fadd", total, variable.get()))

        self.times(-(-count // turns), one_run)


def in_pairs(combine: Callable[[Reg, Reg], Reg], terms: Sequence[Reg]) -> Reg:
    """Combine some terms as a tree, in which each waits for few others."""
    while len(terms) > 1:
        terms = [*terms[2:], combine(*terms[:2])]
    return terms[0]


def vector_total(f: Function, start: Reg, width: int) -> Variable:
    with f.width(width):
        return f.variable(f.vector(start))
