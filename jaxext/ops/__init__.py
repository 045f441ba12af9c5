"""Ready-made kernels. Each is forward-only, and is written with the public API alone."""

from jaxext.ops._attention import attention
from jaxext.ops._dense import layer_norm, rms_norm
from jaxext.ops._losses import cross_entropy, linear_cross_entropy
from jaxext.ops._products import grouped_matmul
from jaxext.ops._scatter import histogram, segment_max, segment_softmax, segment_sum, splat
from jaxext.ops._sequence import selective_scan
from jaxext.ops._sparse import csr_matvec, embedding_bag, gather_scatter

__all__ = [
    "attention",
    "cross_entropy",
    "csr_matvec",
    "embedding_bag",
    "gather_scatter",
    "grouped_matmul",
    "histogram",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "segment_max",
    "segment_softmax",
    "segment_sum",
    "selective_scan",
    "splat",
]
