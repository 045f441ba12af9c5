"""The passes that only the `cpu` back end runs."""
