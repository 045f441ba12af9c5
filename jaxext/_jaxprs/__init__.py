"""Work on jaxprs that the compiler, `fuse`, loops and budgets have in common."""
