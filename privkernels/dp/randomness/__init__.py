"""Random numbers that are as secret as the noise."""
