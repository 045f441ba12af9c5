"""Reverse mode for a loop of known length: its plans, their costs, and their sweeps."""
