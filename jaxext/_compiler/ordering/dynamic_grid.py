"""Run a grid whose size is known only at run time on one of fixed size."""

from collections.abc import Mapping

from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Value
from jaxext._compiler.ir.rewrite import Rewriter

#: Along such an axis, program `p` stands for `p`, `p + _STRIDE`, and so on.
_STRIDE = 256


class _Cycle(Rewriter):
    def __init__(self, kernel: KernelIR, lengths: Mapping[int, Buffer]) -> None:
        super().__init__(kernel)
        self.lengths = lengths

    def program(self, ids: Values) -> None:
        b = self.b

        def nest(ids: list[Value], axes: list[int]) -> Values:
            if not axes:
                return self.block(self.kernel.body, ids)
            at, first = axes[0], ids[axes[0]]
            last = b.map("sub", b.map("max", b.load(b.whole(self.lengths[at])), 0), 1)
            rest = b.map("max", b.map("sub", last, first), 0)
            has_any = b.map("le", first, last)
            count = b.select(has_any, b.map("add", b.map("div", rest, _STRIDE), 1), 0)

            def step(i: Value, _: Values) -> Values:
                id_ = b.map("add", first, b.map("mul", i, _STRIDE))
                return nest([*ids[:at], id_, *ids[at + 1 :]], axes[1:])

            return b.loop(count, (), step)

        nest(list(ids), sorted(self.lengths))


@compiler_pass
def cycle_programs(kernel: KernelIR, lengths: Mapping[int, Buffer]) -> KernelIR:
    """`lengths` gives, for some axes, the input that holds the number of their programs."""
    grid = [_STRIDE if axis in lengths else n for axis, n in enumerate(kernel.grid)]
    return _Cycle(kernel, lengths).run(grid) if lengths else kernel
