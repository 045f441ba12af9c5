"""Check that a function, primitive or kernel behaves under each of JAX's transformations."""

from jaxext.testing._rules import check_rules

__all__ = ["check_rules"]
