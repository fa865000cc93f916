"""Opacus's interface. Users import it from Opacus's own paths, such as privkernels.optimizers."""
