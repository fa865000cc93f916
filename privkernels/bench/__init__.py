"""Benchmarks of the ops and of whole DP-SGD steps. They need only torch and numpy."""
