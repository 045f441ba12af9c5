"""Derive kernels from kernels: forward mode, reverse mode, and what must come before them."""
