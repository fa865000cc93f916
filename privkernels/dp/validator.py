"""Finds and replaces the layers that can be seen to break the guarantee without running them."""

import copy
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar

from torch import nn

from ..runtime import torch_internals
from .errors import PrivacyError

Module = TypeVar("Module", bound=nn.Module)
SUPPORTED = "See docs/engine.md in the repository for the kinds of model that work."
_INSTANCE_NORMS = (
    (nn.BatchNorm1d, nn.InstanceNorm1d),
    (nn.BatchNorm2d, nn.InstanceNorm2d),
    (nn.BatchNorm3d, nn.InstanceNorm3d),
)


class UnsupportedError(PrivacyError):
    """This and its subclasses are Opacus's kinds of fault."""


class UnsupportedModuleError(UnsupportedError):
    """A layer would void the guarantee."""


class ShouldReplaceModuleError(UnsupportedModuleError):
    """Another layer can take its place."""


class IllegalModuleConfigurationError(UnsupportedModuleError):
    """The layer is sound with other settings."""


class UnsupportableModuleError(UnsupportedModuleError):
    """Nothing can take its place."""


class NotYetSupportedModuleError(UnsupportedModuleError):
    """For registered validators: the built-in ones never return it."""


def _faults(layer: nn.Module) -> list[Exception]:
    setting = IllegalModuleConfigurationError
    if isinstance(layer, torch_internals.BatchNorm) and (
        layer.training or not layer.track_running_stats
    ):
        return [ShouldReplaceModuleError("BatchNorm mixes the examples of a batch")]
    if (
        isinstance(layer, torch_internals.InstanceNorm)
        and layer.training
        and layer.track_running_stats
    ):
        return [setting("InstanceNorm's running statistics record the data without noise")]
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
        return [setting("an embedding's max_norm rewrites the rows that the data names")]
    return []


def _reason(error: Exception) -> str:
    """Without the pointer to the manual, which a message has once."""
    return str(error.args[0]) if isinstance(error, PrivacyError) else str(error)


def _other_norm(
    layer: torch_internals.BatchNorm, num_groups: int | None, by_instance: bool
) -> nn.Module:
    norm: nn.Module
    if not by_instance:
        groups = num_groups or math.gcd(32, layer.num_features)
        norm = nn.GroupNorm(groups, layer.num_features, layer.eps, layer.affine)
    elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
        kind = next(new for old, new in _INSTANCE_NORMS if isinstance(layer, old))
        norm = kind(layer.num_features, layer.eps)
    else:
        raise UnsupportableModuleError(
            f"{type(layer).__name__} does not say how many dimensions an InstanceNorm would need: "
            "leave out replace_bn_with_in"
        )
    like = layer.weight if layer.affine else layer.running_mean
    norm = norm.to(like) if like is not None else norm
    norm.requires_grad_(layer.affine and layer.weight.requires_grad)
    # timm's BatchNormAct2d carries its dropout and activation inside.
    extras = list(layer.children())
    return (nn.Sequential(norm, *extras) if extras else norm).train(layer.training)


def _stay_frozen(layer: nn.Module, mode: bool = True) -> nn.Module:
    for child in layer.children():
        child.train(mode)
    return layer


def freeze_batch_norm(module: Module) -> Module:
    """Keeps every BatchNorm in eval mode, whatever `train()` is called later, and returns `module`.

    The layers then use their running statistics, and mix no examples. Their weights still train,
    and the names in `state_dict()` stay. Those statistics count as public.

    Args:
        module: The model, which is changed in place.

    Raises:
        UnsupportedModuleError: a BatchNorm has no running statistics.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, torch_internals.BatchNorm)]
    if not all(layer.track_running_stats for layer in layers):
        raise UnsupportedModuleError(
            "a BatchNorm without running statistics cannot be frozen: use ModuleValidator.fix"
        )
    for layer in layers:
        layer.training = False
        vars(layer)["train"] = functools.partial(_stay_frozen, layer)
    return module


class ModuleValidator:
    """Finds and replaces the layers that would void the guarantee, such as BatchNorm.

    `VALIDATORS` adds to the built-in checks, and `FIXERS` replaces the built-in remedies. Both go
    by a layer's exact type.
    """

    VALIDATORS: ClassVar[dict[type, Callable[[Any], Iterable[Exception]]]] = {}
    FIXERS: ClassVar[dict[type, Callable[..., nn.Module]]] = {}

    @classmethod
    def validate(cls, module: nn.Module, *, strict: bool = False) -> list[Exception]:
        """The faults of `module`, as a list of exceptions. With `strict`, raises PrivacyError
        instead.
        """
        errors: list[Exception] = []
        for name, layer in module.named_modules():
            place = f"layer {name or 'at the top'}"
            errors += [type(fault)(f"{place}: {_reason(fault)}") for fault in _faults(layer)]
            if type(layer) in cls.VALIDATORS:
                errors += cls.VALIDATORS[type(layer)](layer)
        if strict and errors:
            others = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
            remedy = "ModuleValidator.fix(model) mends such layers"
            if any(isinstance(layer, torch_internals.BatchNorm) for layer in module.modules()):
                remedy += (
                    ", and replaces BatchNorm by GroupNorm. For a pretrained model, "
                    "privkernels.freeze_batch_norm(model) keeps its statistics fixed instead"
                )
            raise UnsupportedModuleError(f"{_reason(errors[0])}{others}. {remedy}. {SUPPORTED}")
        return errors

    @classmethod
    def is_valid(cls, module: nn.Module) -> bool:
        """Whether `module` has no fault."""
        return not cls.validate(module)

    @classmethod
    def fix(cls, module: nn.Module, **options: Any) -> nn.Module:
        """A copy without the faults. Build the optimizer from the copy.

        BatchNorm becomes a GroupNorm of `num_groups`, or with `replace_bn_with_in=True` an
        InstanceNorm. A registered fixer receives all the options.
        """
        groups, by_instance = options.get("num_groups"), options.get("replace_bn_with_in", False)
        if by_instance and groups is not None:
            raise ValueError("give either num_groups or replace_bn_with_in")
        if not cls.FIXERS and (unknown := options.keys() - {"num_groups", "replace_bn_with_in"}):
            raise TypeError(f"fix got unexpected arguments: {', '.join(sorted(unknown))}")

        @functools.cache  # a layer that is used twice stays one layer
        def fixed(layer: nn.Module) -> nn.Module:
            for name, child in layer._modules.items():
                if child is not None:
                    layer._modules[name] = fixed(child)
            if type(layer) in cls.FIXERS:
                new, like = (
                    cls.FIXERS[type(layer)](layer, **options),
                    next(layer.parameters(), None),
                )
                return new if like is None else new.to(like.device)
            if isinstance(layer, torch_internals.BatchNorm):
                return _other_norm(layer, groups, by_instance)
            if isinstance(layer, torch_internals.InstanceNorm):
                layer.track_running_stats = False
                layer.running_mean = layer.running_var = layer.num_batches_tracked = None
            elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.max_norm = None
            return layer

        return fixed(copy.deepcopy(module))

    @classmethod
    def fix_and_validate(cls, module: nn.Module, **options: Any) -> nn.Module:
        """`fix` with these `options`, and then a strict `validate` of the copy of `module`."""
        module = cls.fix(module, **options)
        cls.validate(module, strict=True)
        return module
