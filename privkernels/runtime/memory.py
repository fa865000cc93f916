"""How much of a batch fits a device.

The answer follows from the device's total memory, the model and the shapes of a row. It never
follows from real rows, nor from an out-of-memory error on them, since the size of the micro-batch
is published. Nor does it follow from the free memory, so that a run can be repeated.
"""

import os
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from .snapshot import unchanged

CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
# Beside a trained weight lie its gradient, its clipped sum and Adam's two moments.
COPIES_OF_A_TRAINED_WEIGHT = 5
# A private step also holds the layers' output gradients, or the examples' own gradients where those
# are smaller.
COPIES_OF_AN_ACTIVATION = 2


def total_bytes(device: torch.device) -> int:
    """A GPU's memory, or this rank's share of the machine's."""
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_properties(device).total_memory
    whole = psutil.virtual_memory().total
    limit = CGROUP_LIMIT.read_text().strip() if CGROUP_LIMIT.exists() else ""
    own = min(whole, int(limit)) if limit.isdigit() else whole
    return own // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def bytes_for_activations(module: nn.Module, device: torch.device, holders: int = 1) -> int:
    """A share of what the weights leave, if `holders` ranks share those. The rest is for the data,
    the libraries' scratch, the allocator's holes and the error of the estimate. On a GPU it is also
    for an eager micro-batch beside the one that a CUDA graph keeps."""
    weights = sum(
        p.nbytes * (COPIES_OF_A_TRAINED_WEIGHT if p.requires_grad else 1)
        for p in module.parameters()
    )
    return (total_bytes(device) - weights // holders) // (2 if device.type == "cpu" else 3)


def rows_that_fit(module: nn.Module, forward: Callable[[int], object]) -> int:
    """The largest power of two of rows that a training step can take at once, and at least 1.

    Args:
        module: The model, on its device. It is left as it was, and so are torch's generators.
        forward: Runs the model on that many made-up rows of the largest shapes that are allowed,
            as in `lambda rows: module(torch.zeros(rows, 3, 32, 32, device="cuda"))`.
    """
    device = next(module.parameters()).device
    gpus = [] if device.type == "cpu" else [device]
    with unchanged(module), torch.random.fork_rng(gpus, device_type=device.type):
        module.train()
        # The difference leaves out the weights, and their copies under autocast. BatchNorm
        # refuses a single row.
        two, three = (_activation_bytes(forward, rows) for rows in (2, 3))
    row = COPIES_OF_AN_ACTIVATION * max(1, three - two)
    fitting = max(1, (bytes_for_activations(module, device) - two) // row)
    return 1 << fitting.bit_length() - 1


def _activation_bytes(forward: Callable[[int], object], rows: int) -> int:
    """What autograd saves, and the layers' outputs, which also show a frozen or a checkpointed
    part. Views of one tensor count once."""
    storages: dict[int, torch.UntypedStorage] = {}

    def note(value: object) -> None:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            storages[value.untyped_storage().data_ptr()] = value.untyped_storage()

    def save(tensor: Tensor) -> Tensor:
        note(tensor)
        return tensor.detach()

    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(save, lambda saved: saved),
        register_module_forward_hook(lambda _module, _inputs, output: note(output)),
    ):
        forward(rows)
    return sum(storage.nbytes() for storage in storages.values())
