"""A model's state under FSDP2. Files hold whole tensors, for any number of ranks, and a rank holds
one of them at a time."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import deferred
from ...runtime.ranks import Ranks
from ...runtime.storage import LazyTensor
from ..trees import map_leaves


def shard(module: nn.Module, device: torch.device, ranks: Ranks) -> None:
    """Makes each layer of a stack a unit that is gathered by itself, and moves it to `device`.

    It takes the first rank's weights, which may be deferred.
    """
    if ranks.size == 1:
        raise ValueError("shard needs several ranks: start the command with torchrun")
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (ranks.size,))
    weights = {name: _from_first(p, device, ranks) for name, p in module.named_parameters()}
    deferred.replace_tensors(module, _unmade)
    buffers = dict(module.named_buffers(remove_duplicate=False))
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
    module.to_empty(device=device)
    with torch.no_grad():
        for name, p in module.named_parameters():
            local(p).copy_(local(like(weights.pop(name), p)))
        for name, buffer in buffers.items():
            module.get_buffer(name).copy_(buffer)
    ranks.copy_first_(list(module.buffers()))


def _unmade(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return deferred.value(tensor)


def _from_first(tensor: Tensor, device: torch.device, ranks: Ranks) -> LazyTensor:
    """All ranks must fetch it together. Only the first one's tensor needs values."""

    def fetch() -> Tensor:
        if ranks.first:
            own = deferred.value(tensor).detach().to(device)
        else:
            own = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        ranks.copy_first_([own])
        return own

    return LazyTensor(tensor.shape, tensor.dtype, fetch)


def _is_shard(value: Any) -> bool:
    return hasattr(value, "device_mesh")


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if _is_shard(tensor) else tensor


def _gathered(shard: Any) -> Tensor:
    return shard.detach().full_tensor().cpu()


def whole(state: Any) -> Any:
    """`state` with its shards gathered on the host. All ranks must call this."""
    return map_leaves(lambda x: _gathered(x) if _is_shard(x) else x, state)


def lazily(state: Any, gather: Callable[[Any], Tensor] = _gathered) -> Any:
    """`state`, such that a shard is gathered as it is written. All ranks must write it."""
    return map_leaves(
        lambda x: LazyTensor(x.shape, x.dtype, partial(gather, x)) if _is_shard(x) else x, state
    )


def write_on_first(ranks: Ranks, state: Any, write: Callable[[Any], None]) -> None:
    """The first rank calls `write` on the whole state. The others give each shard as it is asked
    for, so that they hear of an error wherever it comes."""
    shards: dict[int, Any] = {}
    map_leaves(lambda x: shards.setdefault(id(x), x) if _is_shard(x) else x, state)
    listed, places = list(shards.values()), {key: i for i, key in enumerate(shards)}

    def lead() -> None:
        try:
            write(lazily(state, lambda x: _gathered(listed[ranks.broadcast(places[id(x)])])))
        finally:
            ranks.broadcast(-1)

    while not ranks.first and (place := ranks.broadcast(-1)) >= 0:
        _gathered(listed[place])
    ranks.on_first(lead)


def read_on_first(ranks: Ranks, read: Callable[[], Any], device: torch.device) -> Any:
    """The first rank's state, whose tensors all ranks then load together, so that they need not
    share a disk. Those that are more than a number are lazy."""
    own: list[Tensor] = []

    def outline(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        own.extend([leaf] if leaf.ndim else [])
        return torch.empty_like(leaf, device="meta") if leaf.ndim else leaf.clone()

    def filled(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or not leaf.is_meta:
            return leaf
        return _from_first(own.pop(0) if ranks.first else leaf, device, ranks)

    return map_leaves(filled, ranks.on_first(lambda: map_leaves(outline, read())))


def fetched(state: Any) -> Any:
    """`state` with its lazy tensors on the host."""
    return map_leaves(
        lambda x: x.fetch().to("cpu", copy=True) if isinstance(x, LazyTensor) else x,
        state,
        lambda x: isinstance(x, LazyTensor),
    )


def like(value: Any, template: Any) -> Any:
    """This rank's part of a whole tensor, if `template` is a shard of one with its shape."""
    if not isinstance(value, Tensor | LazyTensor) or _is_shard(value):
        return value
    value = value.fetch() if isinstance(value, LazyTensor) else deferred.value(value)
    if not _is_shard(template) or value.shape != template.shape:
        return value.clone() if _is_shard(template) else value  # not a view of a file
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = template.device_mesh, template.placements
    return distribute_tensor(value, mesh, placements, src_data_rank=None).clone()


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
