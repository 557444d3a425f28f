"""Priors and posteriors, their predictions and their paths."""
