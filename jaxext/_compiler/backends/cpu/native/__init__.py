"""Compile LLVM text to machine code, keep it, and let XLA call it."""
