"""A model's state under FSDP2. Files hold whole tensors, for any number of ranks."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from .._ranks import Ranks
from .per_example.trees import map_leaves


def shard(module: nn.Module, device: torch.device, ranks: Ranks) -> None:
    """Makes each layer of a stack a unit that is gathered by itself, and moves it to `device`."""
    if ranks.size == 1:
        raise ValueError("shard needs several ranks: start the command with torchrun")
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (ranks.size,))
    uses = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))

    def visit(parent: nn.Module) -> None:
        for child in parent.children():
            own = list(child.parameters())
            if (
                isinstance(parent, nn.Sequential | nn.ModuleList)
                and not isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict)
                and any(p.ndim > 1 for p in own)
                and all(uses[id(p)] == 1 for p in own)
            ):
                fully_shard(child, mesh=mesh)
            else:
                visit(child)

    visit(module)
    fully_shard(module, mesh=mesh, reshard_after_forward=True)


def _is_shard(value: Any) -> bool:
    return hasattr(value, "device_mesh")


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if _is_shard(tensor) else tensor


def whole(state: Any) -> Any:
    """`state` with its shards gathered on the host. All ranks must call this."""
    return map_leaves(lambda x: x.detach().full_tensor().cpu() if _is_shard(x) else x, state)


def like(value: Any, template: Any) -> Any:
    """This rank's part of a whole tensor, if `template` is a shard of one with its shape."""
    if not _is_shard(template) or getattr(value, "shape", None) != template.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, template.device_mesh, template.placements, src_data_rank=None)


def fitted(weights: dict[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    own = module.state_dict()
    return {k: like(v, own.get(k)) for k, v in weights.items()}


def load_weights(module: nn.Module, weights: dict[str, Tensor]) -> None:
    """Some or all of a module's weights, whether it is sharded or not."""
    module.load_state_dict(fitted(weights, module), strict=False)


def load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    held = dict(enumerate(p for group in optimizer.param_groups for p in group["params"]))
    parts = {
        index: {name: like(value, held.get(index)) for name, value in own.items()}
        for index, own in state["state"].items()
    }
    optimizer.load_state_dict({**state, "state": parts})
