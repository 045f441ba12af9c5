"""The tile IR that every kernel becomes, and the tools that build, check and run it."""
