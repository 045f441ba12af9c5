"""Ready-made kernels. Each is forward-only, and is written with the public API alone."""

from jaxext.ops._dense import cross_entropy, layer_norm, rms_norm
from jaxext.ops._scatter import histogram, segment_max, segment_sum, splat
from jaxext.ops._sequence import attention, selective_scan
from jaxext.ops._sparse import csr_matvec, embedding_bag, gather_scatter

__all__ = [
    "attention",
    "cross_entropy",
    "csr_matvec",
    "embedding_bag",
    "gather_scatter",
    "histogram",
    "layer_norm",
    "rms_norm",
    "segment_max",
    "segment_sum",
    "selective_scan",
    "splat",
]
