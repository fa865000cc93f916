"""Opacus's path to these names, so that a script needs only the package's name changed."""

from ..integrations.opacus.grad_sample import (
    GradSampleModule,
    GradSampleModuleFastGradientClipping,
    register_grad_sampler,
)

GradSampleModuleFastGradientClippingFSDP = GradSampleModuleFastGradientClipping
register_norm_sampler = register_grad_sampler

__all__ = [
    "GradSampleModule",
    "GradSampleModuleFastGradientClipping",
    "GradSampleModuleFastGradientClippingFSDP",
    "register_grad_sampler",
    "register_norm_sampler",
]
