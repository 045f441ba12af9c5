"""The load and store primitives. They and the atomics bind each other in their derivatives."""

from jaxext.primitives import rules

masked_load_p = rules.define("masked_load", writes=False)
masked_swap_p = rules.define("masked_swap", writes=True)
