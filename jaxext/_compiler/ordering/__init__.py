"""Find out whether results depend on the order of programs, and rewrite kernels so they do not."""
