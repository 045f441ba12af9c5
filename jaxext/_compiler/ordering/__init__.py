"""Find out whether the order of programs shows, and rewrite kernels so that it does not."""
