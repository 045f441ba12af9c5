"""Estimate the times of jaxext and of XLA, and make the choices that depend on them."""
