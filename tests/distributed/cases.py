"""Each case runs the same way alone and under torchrun, where this file is the script."""

import io
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import privkernels as pk
from privkernels.dp.fsdp import sharding
from privkernels.methods import CONFIGS
from privkernels.training.trainer import Trainer

DP = {"noise_multiplier": 1.0, "accountant": "rdp", "noise_seed": 0}
VISION = {"data": "scenes:24", "steps": 2, "batch_size": 6, "optimizer": "sgd", "lr": 0.1}
CAPTIONS = {**VISION, **DP, "init": "random", "max_tokens": 9, "test_data": "scenes:2"}
TRAINERS = {
    "plain": {"batch_size": 1, "epochs": 1},
    "dpsgd": {**DP, "augment": True, "augmentation_multiplicity": 2, "micro_batch_size": 6},
    "dpsgd empty": {**DP, "batch_size": 1, "epochs": 1},
    "dpsgd sharded": {**DP, "batch_size": 2, "epochs": 1, "shard": True, "model": "mlp-2"},
    "dpsgd correlated": {**DP, "noise": "correlated", "shard": True, "average": 0.5},
    "dpsgd head": {**DP, "model": "scattering", "noise": "correlated", "finetune": "head"},
    "pdsgd": {"noise_seed": 0, "batch_size": 4, "record": True, "epochs": 1},
    "cmim": {},
    "cmim empty": {"batch_size": 1, "epochs": 1, "centroids": "balanced", "lr": 0.01},
    "kd": {"teacher": "mlp"},
    "split": {"model": "mlp-3"},
    "hamp": {},
    "dpcap": {**CAPTIONS, "init": "synthetic", "init_steps": 1},
    "vip": {**VISION, **DP, "init": "random", "data": "part-*.tar", "test_data": "scenes:2"},
    "synthetic": {**VISION, "data": "textures:12"},
    "dpcap sharded": {**CAPTIONS, "shard": True, "max_tokens": 25, "micro_batch_size": 2},
    "vip sharded": {**VISION, **DP, "shard": True, "init_steps": 1, "test_data": "scenes:2"},
    "pkd": {"teacher": "mlp-4", "model": "mlp-2", "epochs": 4},
    "infoscissors": {"batch_size": 3, "epochs": 1, "model": "mlp-3"},
    "infoscissors sampled": {"batch_size": 7, "bound": "sampled", "devices": 2, "model": "mlp-3"},
    "advreg": {},
    "selena": {"submodels": 2, "left_out": 1},
    "nasty": {},
}
ADAPTIVE = {
    "clipping": "adaptive", "unclipped_num_std": 2.0, "target_unclipped_quantile": 0.5,
    "clipbound_learning_rate": 0.2, "min_clipbound": 0.01, "max_clipbound": 10,
}  # fmt: skip
ENGINES = ["ddp step", "fsdp step", "plain", "ddp", "fsdp", "adaptive", "ddp units", "fsdp units"]


def train(name, out, **changes):
    labels = np.arange(40) % 2
    data = np.random.default_rng(0).normal(size=(40, 1, 8, 8)) + labels[:, None, None, None], labels
    settings = {**TRAINERS[name], **changes}
    if "steps" not in settings:
        settings = {"model": "mlp", "epochs": 2, "batch_size": 8, "optimizer": "sgd"} | settings
    if name == "dpcap sharded":
        settings["init"] = str(out.with_name("synthetic"))
    if name == "dpsgd":  # so that its ε does not follow a count under secret noise
        settings["schema"] = str(Path(__file__).with_name("schema.json"))
    if "shard" in settings and "RANK" not in os.environ:
        settings["shard"] = False
    config = CONFIGS[name.split()[0]](**settings, out=str(out))
    return pk.train(config, data=None if "steps" in settings else data)


def interrupted(out, **changes):
    """Secret noise, stopped after the first of its two checkpoints."""
    step = Trainer.step
    with mock.patch.object(
        Trainer, "step", lambda self, i: step(self, i) if i < self.steps - 2 else 1 / 0
    ):
        try:
            train("dpsgd", out, noise_seed=None, **changes)
        except ZeroDivisionError:
            return
    raise AssertionError("it was not interrupted")


def engine(name):
    kind, people = name.split()[0], "units" in name
    joined = dist.is_initialized()
    torch.manual_seed(0)
    data = TensorDataset(torch.randint(7, (12, 3)), torch.randint(3, (12,)))
    torch.manual_seed(dist.get_rank() if joined and kind != "fsdp" else 0)
    model = nn.Sequential(
        nn.Embedding(7, 5), nn.Linear(5, 5), nn.LayerNorm(5), nn.Flatten(), nn.Linear(15, 3)
    )
    if joined and kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model[1])
        fully_shard(model)
    module = nn.parallel.DistributedDataParallel(model) if joined and kind == "ddp" else model
    with warnings.catch_warnings(action="ignore"):
        module, optimizer, loader = (privacy := pk.PrivacyEngine()).make_private(
            module=module,
            optimizer=torch.optim.SGD(model.parameters(), 0.1, 0.5),
            data_loader=DataLoader(data, 3 if people else 2),
            noise_multiplier=1.0,
            max_grad_norm=0.5,
            noise_generator=pk.NoiseStream(3),
            **(ADAPTIVE if kind == "adaptive" else {}),
            **({"units": list("abacbbdeeeff"), "rows_per_unit": 2} if people else {}),
        )
    sizes = []
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
        pk.BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=4 if people else 1, optimizer=optimizer
        ) as pieces,
    ):
        step = pk.PrivateStep(
            optimizer,
            lambda batch: F.cross_entropy(module(batch[0]), batch[1], reduction="none"),
            1,
        )
        for x, y in loader if "step" in name else ():
            step((x, y))
            sizes.append(len(x))
        epochs = 0 if "step" in name else 3 if people else 1
        for x, y in (batch for _ in range(epochs) for batch in pieces):
            optimizer.zero_grad()
            second = module(6 - x).square().mean() if people else 0
            (F.cross_entropy(module(x), y) + second).backward()
            optimizer.step()
            sizes.append(len(x))
    privacy.save_checkpoint(path=(file := io.BytesIO()), module=model, optimizer=optimizer)
    for parameter in model.parameters():
        parameter.detach().zero_()
    privacy.load_checkpoint(path=io.BytesIO(file.getvalue()), module=model, optimizer=optimizer)
    optimizer.original_optimizer.step()  # with the momentum that was loaded
    exchanges = sum(call.args[0].numel() > 100 for call in reduce.call_args_list)
    return sharding.whole(model.state_dict()), torch.tensor(sizes), torch.tensor(exchanges)


def sharded_refusal():
    """One rank leads the check, and all must hear its verdict."""
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Sequential(fully_shard(nn.Linear(4, 4)), nn.Linear(4, 2)))
    model, _, loader = pk.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=DataLoader(torch.randn(15, 4), 15),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    x = next(iter(loader))
    try:
        model(x - x.mean(0)).square().mean().backward()
    except pk.PrivacyError as refusal:
        return str(refusal)
    return "accepted"


if __name__ == "__main__":
    import exchanges

    folder = Path(sys.argv[1])
    mock.patch("privkernels.report.Page.figure").start()  # slow, and the first rank's alone
    for trainer in TRAINERS:
        train(trainer, folder / trainer)
    interrupted(folder / "from two")
    train("dpsgd", folder / "from one", noise_seed=None, resume=True)
    for variant in ENGINES:
        weights, counts, exchanged = engine(variant)
        found = {**weights, "sizes": counts, "exchanges": exchanged}
        safetensors.torch.save_file(found, folder / f"{variant}-{dist.get_rank()}.safetensors")
    (folder / f"refusal-{dist.get_rank()}.txt").write_text(sharded_refusal())
    exchanges.wait_for_a_slow_rank()
    exchanges.replay_graphs()
    torch.save(exchanges.run(folder), folder / f"exchanges-{dist.get_rank()}.pt")
