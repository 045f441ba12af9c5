"""The tile IR that every kernel becomes, and the passes that back ends and derivatives share."""
