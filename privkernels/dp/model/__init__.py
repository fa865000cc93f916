"""A private model: its wrapped forward methods, and the backward pass of a loss on its outputs."""
