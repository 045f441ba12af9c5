"""Estimate the times of jaxext and of XLA, and make the choices that depend on them.

An estimate is a function of the program and the `Machine` alone, so every run chooses alike.
"""
