"""Attacks on finished runs. Their results depend on the training data, so they stay private."""
