"""`fuse` and `explain`: compile the parts of plain JAX code that gain from it, and say which."""

from jaxext.fusion._decorator import Fused, fuse

__all__ = ["Fused", "fuse"]
