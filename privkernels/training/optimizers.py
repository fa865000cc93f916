"""The trainers' optimizers, which update all the weights in one kernel."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .settings import OptimizerSettings


def make_optimizer(settings: OptimizerSettings, module: nn.Module) -> Optimizer:
    parameters, decay = [p for p in module.parameters() if p.requires_grad], settings.weight_decay
    if settings.optimizer == "adamw":
        betas = settings.momentum, settings.beta2
        return torch.optim.AdamW(parameters, settings.lr, betas, weight_decay=decay, fused=True)
    fused = _takes_fused_sgd(module)
    optimizer = torch.optim.SGD(
        parameters, settings.lr, settings.momentum, weight_decay=decay, fused=fused or None
    )
    if fused:
        optimizer.register_step_pre_hook(_start_momentum)
    return optimizer


def has_sparse_gradients(module: nn.Module) -> bool:
    tables = (part for part in module.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag))
    return any(table.sparse for table in tables)


def _takes_fused_sgd(module: nn.Module) -> bool:
    """The fused kernel supports neither sharded weights nor sparse gradients. On a CPU it rounds
    differently from the plain loop, which would break the replay of stored PD-SGD runs."""
    return not has_sparse_gradients(module) and all(
        type(p) is nn.Parameter and p.is_floating_point() and not p.is_cpu
        for p in module.parameters()
        if p.requires_grad
    )


def _start_momentum(optimizer: Optimizer, *_: Any) -> None:
    """Fused SGD fails if a weight gets its first gradient later than the others, as in PKD's
    stages. Momentum that starts at zero gives the same update."""
    for group in optimizer.param_groups:
        for p in group["params"] if group["momentum"] else ():
            if p.grad is not None and "momentum_buffer" not in optimizer.state[p]:
                optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)
