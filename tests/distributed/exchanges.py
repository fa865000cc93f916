"""Cases that record what a rank exchanges, and in what order. They run in cases.py's job."""

import contextlib
import datetime
import importlib.util
import time
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import privkernels as pk
from privkernels.dp.fsdp import sharding
from privkernels.dp.mechanism.sums import Sums
from privkernels.runtime import ranks as _ranks

LAYER = 4 * (8 * 7 + 8)  # the bytes of a layer's sums, with its 7 rows padded for two ranks
LAYERS, STEPS = 5, 3
BUCKETS = LAYERS + 1  # `scale` is one, and the unused layer never travels


class Stack(nn.Module):
    """No layer splits evenly, one is never used, and one rank has no part of `scale`."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(7, 7)
        self.layers = nn.Sequential(*(nn.Linear(7, 7) for _ in range(LAYERS)))
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x[:, 0] * self.scale


@contextlib.contextmanager
def recorded(name, events):
    """Notes when this collective starts, and when it is waited for."""
    collective = getattr(dist, name)

    def start(tensor, *args, **kwargs):
        work = collective(tensor, *args, **kwargs)
        if not kwargs.get("async_op"):
            return work
        events.append("start")
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    with mock.patch.object(dist, name, start):
        yield


def wait_for_a_slow_rank():
    dist.barrier()
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=0.1))
    assert _ranks.Ranks.current().on_first(lambda: time.sleep(0.3) or "done") == "done"
    dist.group.WORLD.set_timeout(datetime.timedelta(minutes=30))


def replay_graphs():
    """Each rank replays its share, and the ranks' sums meet before the noise."""

    if importlib.util.find_spec("triton") is None:
        return
    import emulated_graphs

    def losses(batch):
        return F.mse_loss(model(batch[0]), batch[1], reduction="none")

    found = []
    for graphed in (True, False):
        torch.manual_seed(0)
        model, data = Stack(), TensorDataset(torch.randn(24, 7), torch.randn(24))
        with pytest.MonkeyPatch.context() as patches, warnings.catch_warnings(action="ignore"):
            emulated_graphs.install(patches)
            _, optimizer, loader = pk.PrivacyEngine(accountant="rdp").make_private(
                module=model,
                optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
                data_loader=DataLoader(data, 12),
                noise_multiplier=0.5,
                max_grad_norm=1.0,
                noise_generator=pk.NoiseStream(0),
            )
            step = (optimizer.graphed if graphed else partial(pk.PrivateStep, optimizer))(losses, 4)
            for batch in (batch for _ in range(3) for batch in loader):
                step(batch)
        assert bool(step.replays) == graphed
        found.append(model.state_dict())
    torch.testing.assert_close(*found)


def stack(mesh=None, held=2**28, parts=1):
    """The weights, each step's events by micro-batch, and the micro-batches' sizes. The sums take
    each in `parts`."""
    torch.manual_seed(0)
    data, weights = TensorDataset(torch.randn(15, 7), torch.randn(15)), Stack().state_dict()
    with torch.device("meta"):
        model = Stack()
    with contextlib.ExitStack() as patches, warnings.catch_warnings(action="ignore"):
        patches.enter_context(mock.patch.object(_ranks, "BUCKET_BYTES", 4 * (7 * 7 + 7)))
        steps, rows, events = [[]], [], []
        if mesh:
            for part in (*model.layers, model):
                fully_shard(part, mesh=mesh)
            patches.enter_context(mock.patch("privkernels.dp.fsdp.sums.HELD_BYTES", held))
            scatter = "reduce_scatter_" + (
                "single" if hasattr(dist, "reduce_scatter_single") else "tensor"
            )
            patches.enter_context(recorded(scatter, events))
        patches.enter_context(recorded("all_reduce", events))
        model.to_empty(device="cpu")
        sharding.load_weights(model, weights)
        model, optimizer, loader = pk.PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            data_loader=DataLoader(data, 15 // STEPS),
            noise_multiplier=1.0,
            max_grad_norm=0.5,
            noise_generator=pk.NoiseStream(1),
        )
        holder, compute = optimizer._mechanism.sums, Sums.add

        def computing(self, sums, *args):
            compute(self, sums, *args)
            whole = sum(total.nbytes for p, total in sums.items() if not hasattr(p, "placements"))
            events.append(whole)

        def add(sums, entries, weights):
            named = {id(p): index for index, p in enumerate(optimizer._model.parameters)}
            for part in reversed(range(parts)):
                own = [e for e in entries if named[id(e.parameter)] * parts // len(named) == part]
                type(holder).add(holder, sums, own, weights)
            entries.clear()

        patches.enter_context(mock.patch.object(Sums, "add", computing))
        patches.enter_context(mock.patch.object(holder, "add", add))
        events.clear()
        with pk.BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=1, optimizer=optimizer
        ) as pieces:
            for x, y in pieces:
                optimizer.zero_grad()
                F.mse_loss(model(x), y).backward()
                optimizer.step()
                steps[-1].append(events.copy())
                steps += [] if optimizer._mechanism.mid_batch else [[]]
                rows.append(len(x))
                events.clear()
    return sharding.whole(model.state_dict()), steps[:-1], rows


def run(folder):
    """On a group that refuses all that lies on the host, as NCCL does."""
    rank = dist.get_rank()
    dist.destroy_process_group()
    dist.init_process_group("cuda:gloo", f"file://{folder}/store", rank=rank, world_size=2)
    try:
        dist.all_reduce(torch.zeros(1))
    except RuntimeError:
        mesh = DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu")
        return {
            "replicated": stack(),
            "all held": stack(mesh),
            "three held": stack(mesh, held=3 * LAYER),
            "three held, in parts": stack(mesh, held=3 * LAYER, parts=4),
            "none held": stack(mesh, held=0),
        }
    raise AssertionError("the stand-in for NCCL took a tensor on the host")
