"""From jaxprs to the IR, and the expansions of the JAX primitives that the IR lacks."""
