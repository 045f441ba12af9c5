"""The Triton functions that generated code may call. A module gets the text of those it uses."""

import re

_COMBINE = {
    "product": "a * b",
    "larger": "tl.maximum(a, b, tl.PropagateNan.ALL)",
    "smaller": "tl.minimum(a, b, tl.PropagateNan.ALL)",
    "bits_and": "a & b",
    "bits_or": "a | b",
    "bits_xor": "a ^ b",
}
_FLOAT_ATOMIC = """\
def float_atomic_{fn}(cell, x, mask, nan, SEM: tl.constexpr):
    # Triton compares the bits as integers, so only a NaN with the sign of `nan` beats every number.
    old = tl.atomic_{fn}(cell, tl.where(x != x, nan, x), mask, sem=SEM)
    tl.atomic_{fn}(cell, nan, mask & (old != old), sem=SEM)
    return old"""

#: A blank line ends each function, and a function calls only those before it.
_SOURCE = f"""\
def turns(cell, live, REVERSE: tl.constexpr):
    # For each lane, how many live lanes come before it at its cell.
    lane = tl.arange(0, cell.shape[0])
    if REVERSE:
        lane = -lane
    before = (cell[:, None] == cell[None, :]) & (lane[None, :] < lane[:, None]) & live[None, :]
    return tl.where(live, tl.sum(before.to(tl.int32), 1), -1)

{_FLOAT_ATOMIC.format(fn="max")}

{_FLOAT_ATOMIC.format(fn="min")}

def matches(bits, expected, CELL: tl.constexpr):
    a, b = bits.to(CELL, bitcast=True).to(expected.dtype).to(CELL), expected.to(CELL)
    return (a == b) | ((a != a) & (b != b))

def float_atomic_cas(cell, expected, x, BITS: tl.constexpr):
    # The hardware compares bits, but the zeros are equal, and a NaN matches any other.
    word = cell.to(tl.pointer_type(BITS))
    seen = tl.atomic_or(word, 0)
    trying = matches(seen, expected, x.dtype)
    while trying:
        found = tl.atomic_cas(word, seen, x.to(BITS, bitcast=True))
        trying = (found != seen) & matches(found, expected, x.dtype)
        seen = found
    return seen.to(x.dtype, bitcast=True)

def negated(x):
    # Triton 3.6 computes `-x` as `0 - x`, which gives +0 for +0.
    if x.dtype.primitive_bitwidth == 64:
        bits = x.to(tl.uint64, bitcast=True) ^ 0x8000000000000000
    else:
        bits = x.to(tl.uint32, bitcast=True) ^ 0x80000000
    return bits.to(x.dtype, bitcast=True)

def plus(a, b):
    # Triton 3.6 turns a plain sum of broadcast products into a matrix product in TF32.
    return a - negated(b)

def usual_precision(_semantic=None):
    # As for XLA, that of an f32 product is TF32 on NVIDIA and IEEE on AMD. Triton runs a builtin
    # while it compiles, and shows it the options of the target. Its interpreter shows none.
    options = _semantic and _semantic.builder.options
    return tl.constexpr(options.default_dot_input_precision if options else "tf32")
usual_precision.__triton_builtin__ = True

def to_tf32(x):
    # Tensor cores drop the last 13 bits, which would pull every product towards zero.
    if usual_precision() == "tf32":
        bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    return x

def ones_in(x):
    # AMD's `libdevice` counts no bits in Triton 3.6.
    x = x.to(tl.uint64) & (0xFFFFFFFFFFFFFFFF >> (64 - x.dtype.primitive_bitwidth))
    x -= (x >> 1) & 0x5555555555555555
    x = (x & 0x3333333333333333) + ((x >> 2) & 0x3333333333333333)
    return ((((x + (x >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56).to(tl.int32)

def leading_zeros(x):
    for k in tl.static_range(5 + (x.dtype.primitive_bitwidth == 64)):
        x |= x >> (1 << k)
    return ones_in(~x)

def agreed(x, THREADS: tl.constexpr):
    # Each thread read the scalar at its own time. All must go on with the same value.
    return tl.sum(tl.where(tl.arange(0, THREADS) == 0, x, 0), 0).to(x.dtype)"""

FUNCTIONS = {name: f"def {name}(a, b):\n    return {body}" for name, body in _COMBINE.items()}
FUNCTIONS |= {text[len("def ") : text.index("(")]: text for text in _SOURCE.split("\n\n")}


def definitions(body: str) -> list[str]:
    """The functions that a kernel's text mentions, and those that they call."""
    found: list[str] = []
    for name, text in reversed(FUNCTIONS.items()):
        if re.search(rf"\b{name}[()]", "".join([body, *found])):
            decorator = "" if "__triton_builtin__" in text else "@triton.jit\n"
            found.append(decorator + text)
    return found[::-1]
