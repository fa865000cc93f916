"""The private step as CUDA graphs: one for a micro-batch of each shape, and one for the noise."""
