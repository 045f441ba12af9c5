"""Named arrays and their functions. To a type checker, `import x as x` makes a name public."""

from jaxext.axes import random as random
from jaxext.axes._array import (
    NamedArray as NamedArray,
    dot as dot,
    logsumexp as logsumexp,
    named as named,
)
from jaxext.axes._axis import Axis as Axis
from jaxext.axes._creation import (
    arange as arange,
    full as full,
    full_like as full_like,
    linspace as linspace,
    one_hot as one_hot,
    ones as ones,
    ones_like as ones_like,
    stack as stack,
    tril as tril,
    triu as triu,
    zeros as zeros,
    zeros_like as zeros_like,
)
from jaxext.axes._elementwise import (
    abs as abs,
    add as add,
    arccos as arccos,
    arcsin as arcsin,
    arctan as arctan,
    arctan2 as arctan2,
    ceil as ceil,
    clip as clip,
    cos as cos,
    cosh as cosh,
    divide as divide,
    elu as elu,
    equal as equal,
    erf as erf,
    exp as exp,
    exp2 as exp2,
    expm1 as expm1,
    floor as floor,
    floor_divide as floor_divide,
    gelu as gelu,
    greater as greater,
    greater_equal as greater_equal,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    leaky_relu as leaky_relu,
    less as less,
    less_equal as less_equal,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    log_sigmoid as log_sigmoid,
    logaddexp as logaddexp,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    maximum as maximum,
    minimum as minimum,
    mod as mod,
    multiply as multiply,
    negative as negative,
    not_equal as not_equal,
    power as power,
    reciprocal as reciprocal,
    relu as relu,
    round as round,
    rsqrt as rsqrt,
    sigmoid as sigmoid,
    sign as sign,
    silu as silu,
    sin as sin,
    sinh as sinh,
    softplus as softplus,
    sqrt as sqrt,
    square as square,
    stop_gradient as stop_gradient,
    subtract as subtract,
    tan as tan,
    tanh as tanh,
    where as where,
)
from jaxext.axes._indexing import take as take
from jaxext.axes._reductions import (
    argmax as argmax,
    argmin as argmin,
    argsort as argsort,
    cumprod as cumprod,
    cumsum as cumsum,
    log_softmax as log_softmax,
    softmax as softmax,
    sort as sort,
)
from jaxext.axes._shapes import (
    concatenate as concatenate,
    flatten_axes as flatten_axes,
    rearrange as rearrange,
    rename as rename,
    roll as roll,
    split as split,
    unbind as unbind,
    unflatten_axis as unflatten_axis,
)
from jaxext.axes._sharding import axis_mapping as axis_mapping, shard as shard
from jaxext.axes._vmap import vmap as vmap

all = NamedArray.all
any = NamedArray.any
broadcast_axis = NamedArray.broadcast_axis
broadcast_to = NamedArray.broadcast_to
max = NamedArray.max
mean = NamedArray.mean
min = NamedArray.min
prod = NamedArray.prod
std = NamedArray.std
sum = NamedArray.sum
var = NamedArray.var

__all__ = [x for x in dir() if x[0] != "_"]  # pyright: ignore[reportUnsupportedDunderAll]
