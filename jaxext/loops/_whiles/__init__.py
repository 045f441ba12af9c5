"""Reverse mode for a loop of unknown length, and for a batch of them."""
