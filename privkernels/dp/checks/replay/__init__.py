"""Runs a loss again on changed batches, and compares the units' gradients."""
