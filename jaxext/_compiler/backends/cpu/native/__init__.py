"""Compile LLVM text to machine code, and let XLA call it."""
