"""The one training loop, its settings and its run folders."""
