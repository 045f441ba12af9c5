"""Named arrays and their functions. To a type checker, `import x as x` makes a name public."""

import typing as _typing

from jaxext.axes import random as random
from jaxext.axes._array import NamedArray as NamedArray, named as named
from jaxext.axes._axis import Axis as Axis
from jaxext.axes._creation import (
    arange as arange,
    full as full,
    full_like as full_like,
    linspace as linspace,
    one_hot as one_hot,
    ones as ones,
    ones_like as ones_like,
    tril as tril,
    triu as triu,
    zeros as zeros,
    zeros_like as zeros_like,
)
from jaxext.axes._dot import dot as dot
from jaxext.axes._elementwise import *  # noqa: F403
from jaxext.axes._indexing import take as take
from jaxext.axes._reductions import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    argsort as argsort,
    cumprod as cumprod,
    cumsum as cumsum,
    log_softmax as log_softmax,
    logsumexp as logsumexp,
    max as max,
    mean as mean,
    min as min,
    prod as prod,
    softmax as softmax,
    sort as sort,
    std as std,
    sum as sum,
    var as var,
)
from jaxext.axes._shapes import (
    broadcast_axis as broadcast_axis,
    broadcast_to as broadcast_to,
    concatenate as concatenate,
    flatten_axes as flatten_axes,
    rearrange as rearrange,
    rename as rename,
    roll as roll,
    split as split,
    stack as stack,
    unbind as unbind,
    unflatten_axis as unflatten_axis,
)
from jaxext.axes._sharding import axis_mapping as axis_mapping, shard as shard
from jaxext.axes._vmap import vmap as vmap

if not _typing.TYPE_CHECKING:
    __all__ = [name for name in dir() if not name.startswith("_")]
