"""Sampling, clipping, sums and noise: all that releases a value from private data."""
