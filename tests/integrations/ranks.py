"""Each library on two ranks. Every rank checks its own weights against the oracle."""

import copy
import os
import sys

import accelerate
import torch
from accelerate.state import AcceleratorState
from integrations import test_hf, test_lightning, tiny
from oracle import flat, relative_error
from torch.utils.data import DataLoader

import privkernels as pk
from privkernels.dp.optimizer import is_sharded

ONE_EACH = {"per_device_train_batch_size": 1}
SAVING = {"save_strategy": "steps", "save_steps": 2, **ONE_EACH}


def with_accelerate(first):
    accelerator, before = accelerate.Accelerator(cpu=True), test_lightning.Model()
    model = copy.deepcopy(before).net
    loader = DataLoader(test_lightning.DATA, 2 if first else 4, shuffle=True)
    parts = model, torch.optim.SGD(model.parameters(), 0.5), loader
    parts = accelerator.prepare(*parts) if first else parts
    parts = (engine := pk.PrivacyEngine()).make_private(
        **dict(zip(("module", "optimizer", "data_loader"), parts, strict=True)),
        noise_multiplier=0.0,
        max_grad_norm=tiny.BOUND,
    )
    wrapped, optimizer, loader = parts if first else accelerator.prepare(*parts)
    with tiny.drawn() as draws:
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(torch.nn.functional.cross_entropy(wrapped(batch["x"]), batch["y"]))
            optimizer.step()
    assert engine.accountant.history == [(0, 1 / 3, 3)]
    change = (flat(model.parameters()) - flat(before.parameters())).detach()
    expected = tiny.expected_change(before, test_lightning.DATA, draws, 4, test_lightning.loss)
    assert relative_error(change, expected) < 1e-5


def sharded():
    """Accelerate shards on GPUs only, so it is told that it has chosen FSDP."""
    start = AcceleratorState.__init__

    def as_on_gpus(self, *arguments, fsdp_plugin=None, **options):
        start(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin := fsdp_plugin or vars(self).get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = as_on_gpus
    privacy, before = pk.Privacy(**test_hf.EXACT, **test_hf.PEOPLE), tiny.model()
    config = {
        "version": 2,
        "cpu_ram_efficient_loading": False,
        "state_dict_type": "FULL_STATE_DICT",
    }
    settings = {"fsdp": True, "fsdp_config": config, "output_dir": "sharded", **SAVING}
    own = test_hf.trainer(privacy, **settings)
    with tiny.drawn() as draws:
        own.train()
    assert is_sharded(own.model)
    own.save_model("whole")
    own.accelerator.wait_for_everyone()
    change = flat(before.from_pretrained("whole").parameters()) - flat(before.parameters())
    expected = tiny.expected_change(before, tiny.records(), draws, 4)
    assert relative_error(change.detach(), expected) < 1e-4
    settings |= {"optim": "adamw_torch", "output_dir": "adam"}  # torch loads no empty state
    test_hf.trainer(privacy, **settings).train()
    (resumed := test_hf.trainer(privacy, **settings)).train("adam/checkpoint-2")
    assert len(resumed.privacy_engine.accountant) == 4


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    os.environ["ACCELERATE_USE_CPU"] = "true"
    with_accelerate(first=True)
    with_accelerate(first=False)
    privacy = pk.Privacy(**test_hf.EXACT, **test_hf.PEOPLE)
    test_hf.assert_exact(test_hf.trainer(privacy, **SAVING), tiny.records())
    (resumed := test_hf.trainer(privacy, **SAVING)).train("out/checkpoint-2")
    assert len(resumed.privacy_engine.accountant) == 4
    test_hf.check_dpo(**ONE_EACH)
    test_lightning.check_steps({}, 4, batch_size=1, devices=2, strategy="ddp")
    sharded()
