"""Rewrites from IR to IR, one in each file."""
