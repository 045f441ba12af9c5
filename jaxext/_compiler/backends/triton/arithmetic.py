"""The elementwise functions as Triton text."""

import numpy as np

from jaxext._compiler.ir.types import BOOL, F32

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMMON = {fn: f"{{}} {sign} {{}}" for fn, sign in _OPERATORS.items()}
_COMMON |= {"neg": "-{}", "not": "~{}", "abs": "tl.abs({})", "select": "tl.where({}, {}, {})"}
_INTEGER = _COMMON | {
    "div": "{} // {}",
    "rem": "{} % {}",
    "max": "tl.maximum({}, {})",
    "min": "tl.minimum({}, {})",
    "shift_left": "{} << {}",
    "shift_right_arithmetic": "{} >> {}",
    "shift_right_logical": "{} >> {}",
    "clz": "leading_zeros({})",
    "population_count": "ones_in({})",
}
_BOOLEAN = _COMMON | {"add": "{} | {}", "max": "{} | {}", "mul": "{} & {}", "min": "{} & {}"}
_DOUBLE = _COMMON | {
    **{fn: f"tl.{fn}({{}})" for fn in "ceil cos floor log sin sqrt".split()},
    # XLA calls these too. `tl.exp` loses a bit each time that its argument doubles, and on AMD
    # `tl.rsqrt` takes a subnormal for zero.
    **{fn: f"libdevice.{fn}({{}})" for fn in ("exp", "expm1", "log1p", "rsqrt", "tanh")},
    "atan2": "libdevice.atan2({}, {})",
    "div": "{} / {}",
    "fma": "tl.fma({}, {}, {})",
    "max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "multiply_add": "tl.fma({}, {}, {})",
    "neg": "negated({})",
    "pow": "libdevice.pow({}, {})",
    "rem": "libdevice.fmod({}, {})",
    "round": "libdevice.nearbyint({})",
}
_SINGLE = _DOUBLE | {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}


def template(fn: str, dtype: np.dtype) -> str:
    """The text of a function that `define_arithmetic` leaves, with `{}` for each operand."""
    if dtype.kind in "biu":
        return (_BOOLEAN if dtype == BOOL else _INTEGER)[fn]
    return (_SINGLE if dtype == F32 else _DOUBLE)[fn]
