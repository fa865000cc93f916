"""Opacus's path to these names, so that a script needs only the package's name changed."""

from ..integrations.opacus.optimizers import (
    AdaClipDPOptimizer,
    DistributedDPOptimizer,
    DPOptimizer,
    DPPerLayerOptimizer,
    SimpleDistributedPerLayerOptimizer,
    get_optimizer_class,
)

DPOptimizerFastGradientClipping = DPOptimizer
DistributedDPOptimizerFastGradientClipping = DistributedDPOptimizer
FSDPOptimizerFastGradientClipping = DistributedDPOptimizer

__all__ = [
    "AdaClipDPOptimizer",
    "DPOptimizer",
    "DPOptimizerFastGradientClipping",
    "DPPerLayerOptimizer",
    "DistributedDPOptimizer",
    "DistributedDPOptimizerFastGradientClipping",
    "FSDPOptimizerFastGradientClipping",
    "SimpleDistributedPerLayerOptimizer",
    "get_optimizer_class",
]
