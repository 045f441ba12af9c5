"""Write the LLVM text of a kernel."""
