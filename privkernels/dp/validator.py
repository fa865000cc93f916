"""Finds and replaces the layers that can be seen to break the guarantee without running them."""

import copy
import math

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from .errors import PrivacyError


def _fault(layer: nn.Module) -> str | None:
    if isinstance(layer, _BatchNorm) and (layer.training or not layer.track_running_stats):
        return "BatchNorm mixes the examples of a batch"
    if isinstance(layer, _InstanceNorm) and layer.training and layer.track_running_stats:
        return "InstanceNorm's running statistics record the data without noise"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
        return "an embedding's max_norm rewrites the rows that the data names"
    return None


def _group_norm(layer: _BatchNorm, num_groups: int | None) -> nn.Module:
    groups = num_groups or math.gcd(32, layer.num_features)
    like = layer.weight if layer.affine else layer.running_mean
    norm = nn.GroupNorm(groups, layer.num_features, layer.eps, layer.affine)
    norm = norm.to(like) if like is not None else norm
    norm.requires_grad_(layer.affine and layer.weight.requires_grad)
    # timm's BatchNormAct2d carries its dropout and activation inside.
    extras = list(layer.children())
    return (nn.Sequential(norm, *extras) if extras else norm).train(layer.training)


class ModuleValidator:
    @classmethod
    def validate(cls, module: nn.Module, *, strict: bool = False) -> list[PrivacyError]:
        """The faults found; with `strict`, raises if there are any."""
        faults = [(name, _fault(layer)) for name, layer in module.named_modules()]
        errors = [
            PrivacyError(f"layer {name or 'at the top'}: {fault}")
            for name, fault in faults
            if fault
        ]
        if strict and errors:
            others = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
            raise PrivacyError(
                f"{errors[0]}{others}. ModuleValidator.fix(model) replaces such layers, BatchNorm "
                "by GroupNorm."
            )
        return errors

    @classmethod
    def is_valid(cls, module: nn.Module) -> bool:
        return not cls.validate(module)

    @classmethod
    def fix(cls, module: nn.Module, *, num_groups: int | None = None) -> nn.Module:
        """A copy without the faults. Build the optimizer from the copy."""

        def fixed(layer: nn.Module) -> nn.Module:
            if isinstance(layer, _BatchNorm):
                return _group_norm(layer, num_groups)
            if isinstance(layer, _InstanceNorm):
                layer.track_running_stats = False
                layer.running_mean = layer.running_var = layer.num_batches_tracked = None
            elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.max_norm = None
            for name, child in layer._modules.items():
                if child is not None:
                    layer._modules[name] = fixed(child)
            return layer

        return fixed(copy.deepcopy(module))

    @classmethod
    def fix_and_validate(cls, module: nn.Module, *, num_groups: int | None = None) -> nn.Module:
        module = cls.fix(module, num_groups=num_groups)
        cls.validate(module, strict=True)
        return module
