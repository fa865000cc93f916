"""Runs a model on a few rows, to plan its per-example gradients and to see any mixing."""
