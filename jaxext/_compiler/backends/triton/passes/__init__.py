"""The passes that bring a lowered kernel down to what Triton has."""
