"""The only importer of `jax._src`, and the home of every difference between JAX versions."""

from jax._src import ad_util, core, effects, source_info_util
from jax._src.interpreters import ad, batching, mlir
from jax._src.interpreters import partial_eval as pe

__all__ = ["ad", "ad_util", "batching", "core", "effects", "mlir", "pe", "source_info_util"]
