"""Define a JAX primitive and its rules, in the same way on every supported JAX."""

from jaxext.extend.primitive import Primitive

__all__ = ["Primitive"]
