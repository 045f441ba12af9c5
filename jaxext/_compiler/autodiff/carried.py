"""Carry cotangents through a loop with the masks of their live lanes.

A mask's shape is known only once the loop's body is built. So it starts as a guess, and the pass
runs again until no guess has had to grow. A cotangent that is live everywhere carries no mask.
"""

from collections.abc import Sequence

import numpy as np

from jaxext._compiler.autodiff.cotangents import Cotangent, within
from jaxext._compiler.ir.builder import Builder, Values
from jaxext._compiler.ir.nodes import Op, Value
from jaxext._compiler.ir.types import Shape

MaskShape = Shape | None
#: The shape of the mask for each position among a loop's cotangents, where the first guess failed.
Masks = dict[tuple[Op, int], MaskShape]


def _grown(shape: MaskShape, live: Value | None) -> MaskShape:
    return None if shape is None or live is None else np.broadcast_shapes(shape, live.shape)


class Carried:
    def __init__(self, b: Builder, masks: Masks, loop: Op, start: Sequence[Cotangent]) -> None:
        self.b, self.masks, self.loop = b, masks, loop
        self.shapes = [_grown(masks.get((loop, k), ()), ct.live) for k, ct in enumerate(start)]

    def pack(self, cts: Sequence[Cotangent]) -> list[Value]:
        b, lives = self.b, []
        for k, (ct, shape) in enumerate(zip(cts, self.shapes, strict=True)):
            if (needed := _grown(shape, ct.live)) != shape:
                self.masks[self.loop, k] = needed
            if shape is not None:
                live = ct.live if ct.live and needed == shape else b.const(True, bool)
                lives.append(b.broadcast(live, shape))
        return [ct.value(b) for ct in cts] + lives

    def unpack(self, state: Values) -> list[Cotangent]:
        lives = iter(state[len(self.shapes) :])
        return [
            within(self.b, x, None if shape is None else next(lives))
            for x, shape in zip(state[: len(self.shapes)], self.shapes, strict=True)
        ]
