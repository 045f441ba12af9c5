"""Small constant arrays of indices, whose values are compiled into kernels.

An index that counts up then becomes a contiguous run, and one in range needs no check.
"""

import jax
import numpy as np

from jaxext import _compat
from jaxext._compat import Jaxpr, core
from jaxext._compiler.frontend import keys
from jaxext._compiler.ir.nodes import Constant
from jaxext._jaxprs.masks import Mask, omit, pick
from jaxext.fusion._regions import Region

_MOST_CELLS = 256


def is_index_table(x: object) -> bool:
    if isinstance(x, core.Tracer) or not _compat.is_plain_array(aval := jax.typeof(x)):
        return False
    is_index = isinstance(aval.dtype, np.dtype) and aval.dtype.kind in "ib"
    is_placed = isinstance(x, jax.Array) and x.committed  # As an argument, it picks the device.
    return is_index and not is_placed and 0 < aval.size <= _MOST_CELLS


def lift_data(jaxpr: Jaxpr) -> tuple[Jaxpr, Mask]:
    """A jaxpr that takes its other constants as leading arguments, and which those are."""
    body, consts = _compat.open_jaxpr(jaxpr)
    lifted = [k >= len(consts) or not is_index_table(consts[k]) for k in range(len(body.constvars))]
    inner = _compat.without_constants(jaxpr)
    if not all(lifted):
        inner = inner.replace(
            constvars=omit(body.constvars, lifted),
            invars=[*pick(body.constvars, lifted), *body.invars],
            debug_info=body.debug_info.with_unknown_names(),
        )
    return _compat.close_jaxpr(inner, omit(consts, lifted[: len(consts)])), lifted


def tables_of(region: Region) -> dict[core.Var, Constant]:
    """The inputs that every program of a region reads whole, and whose values it may know."""
    constants = region.graph.constants
    whole = (x for x, axis in region.inputs.items() if axis is None and x in constants)
    return {
        x: Constant(np.array(constants[x], keys.raw_type(x.aval).dtype))
        for x in whole
        if is_index_table(constants[x])
    }
