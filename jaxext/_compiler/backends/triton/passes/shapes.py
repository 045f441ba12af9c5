"""The shapes of Triton's tiles, whose axes are padded to powers of two."""

import math
from collections.abc import Sequence

from jaxext.primitives._access import Access

#: Triton's limit on the elements of a tensor.
MAX_ELEMENTS = 2**20


def pad(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def padded(shape: Sequence[int]) -> list[int]:
    return [pad(n) for n in shape]


def padded_size(shape: Sequence[int]) -> int:
    return math.prod(padded(shape))


def moving_axes(access: Access) -> list[int | None]:
    return [next((a for a, s in enumerate(dim.strides) if s), None) for dim in access.dims]


def gathered_dims(shape: Sequence[int], access: Access) -> list[int]:
    """The dimensions along which a view moves elements, which Triton cannot do by indexing."""
    return [
        d
        for d, (dim, axis) in enumerate(zip(access.dims, moving_axes(access), strict=True))
        if shape[d] > 1
        and (
            axis is None
            or (dim.offset, dim.strides[axis], pad(access.shape[axis])) != (0, 1, pad(shape[d]))
        )
    ]


def reshapes_freely(old: Sequence[int], new: Sequence[int]) -> bool:
    """Whether reshaping the padded tile puts each real element in its place."""

    def runs(shape: Sequence[int]) -> list[tuple[int, int]]:
        """The real and the padded lengths of the stretches that no padding interrupts."""
        found = [(1, 1)]
        for n in reversed([n for n in shape if n > 1]):
            if found[-1][0] != found[-1][1]:
                found.append((1, 1))
            found[-1] = found[-1][0] * n, found[-1][1] * pad(n)
        return found

    return runs(old) == runs(new)
