"""Kernels that differentiate themselves, and scans that fit a memory budget, for JAX."""
