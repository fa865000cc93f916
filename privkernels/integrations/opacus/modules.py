"""Opacus's layers, wrappers and helpers for modules."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...dp import ModuleValidator
from ...runtime.ranks import Ranks

F = TypeVar("F", bound=Callable[..., Any])


class DPRNN(nn.RNN):
    """nn.RNN, with `nonlinearity` last among the positional arguments, as in Opacus."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
        proj_size: int = 0,
        nonlinearity: str = "tanh",
    ) -> None:
        if proj_size:
            raise ValueError("only an LSTM takes proj_size")
        sizes = input_size, hidden_size, num_layers
        super().__init__(*sizes, nonlinearity, bias, batch_first, dropout, bidirectional)


class DifferentiallyPrivateDistributedDataParallel(nn.Module):
    """Gives every rank the first one's weights. The private optimizer exchanges the gradients."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.module = model
        Ranks.current().copy_first_(list(model.parameters()))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def FSDP2Wrapper(
    model: nn.Module, *, opacus_high_precision_layers: Sequence[type] = (), **options: Any
) -> nn.Module:
    """`fully_shard(**options)` on each block of a ModuleList or Sequential, then on the whole.

    Layers of the types in `opacus_high_precision_layers` compute in the default dtype.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    containers = [m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
    blocks = {block for container in containers for block in container}
    low = options.get("mp_policy", MixedPrecisionPolicy()).param_dtype  # the next layer expects it
    precise: dict[str, Any] = options | {
        "mp_policy": MixedPrecisionPolicy(torch.get_default_dtype(), None, low)
    }
    for part in reversed(list(model.modules())[1:]):
        own = uses(part)
        # A tied weight is gathered by a block that holds all its uses, and a list is never called.
        if not own or any(everywhere[p] > count for p, count in own.items()):
            continue
        if isinstance(part, tuple(opacus_high_precision_layers)):
            fully_shard(part, **precise)
        elif part in blocks and type(part).forward is not nn.Module.forward:
            fully_shard(part, **options)
    fully_shard(model, **options)
    return model


def _registering(table: dict[type, Any], classes: type | Sequence[type]) -> Callable[[F], F]:
    def decorator(function: F) -> F:
        table.update(
            dict.fromkeys(classes if isinstance(classes, Sequence) else [classes], function)
        )
        return function

    return decorator


def register_module_validator(
    target_class_or_classes: type | Sequence[type],
    validator_class: type[ModuleValidator] = ModuleValidator,
) -> Callable[[F], F]:
    """Decorates a function from a layer to a list of errors. The built-in checks still run."""
    return _registering(validator_class.VALIDATORS, target_class_or_classes)


def register_module_fixer(
    target_class_or_classes: type | Sequence[type],
    validator_class: type[ModuleValidator] = ModuleValidator,
) -> Callable[[F], F]:
    """Decorates a function from a layer, and the options of `fix`, to its replacement."""
    return _registering(validator_class.FIXERS, target_class_or_classes)


def requires_grad(module: nn.Module, *, recurse: bool = False) -> bool:
    return any(p.requires_grad for p in module.parameters(recurse))


def has_trainable_params(module: nn.Module) -> bool:
    """Among its own, not its children's."""
    return requires_grad(module)


def parametrized_modules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, part) for name, part in module.named_modules() if [*part.parameters(False)])


def trainable_modules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, part) for name, part in module.named_modules() if requires_grad(part))


def trainable_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return ((name, p) for name, p in module.named_parameters() if p.requires_grad)


def clone_module(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module)


def get_submodule(module: nn.Module, target: str) -> nn.Module:
    return module.get_submodule(target)


def are_state_dict_equal(sd1: Mapping[str, Tensor], sd2: Mapping[str, Tensor]) -> bool:
    """To within torch.allclose."""
    return sd1.keys() == sd2.keys() and all(torch.allclose(sd1[key], sd2[key]) for key in sd1)
