"""Opacus's path to these names, so that a script needs only the package's name changed."""

from ..integrations.opacus.sampling import (
    DistributedUniformWithReplacementSampler,
    UniformWithReplacementSampler,
)

__all__ = ["DistributedUniformWithReplacementSampler", "UniformWithReplacementSampler"]
