"""Observations, their layout for the solvers, and tables."""
