"""Each library on two ranks. Every rank checks its own weights against the oracle."""

import os
import sys

import accelerate
from accelerate.state import AcceleratorState
from integrations import test_accelerate, test_hf, test_lightning, tiny
from oracle import flat, relative_error

import privkernels as pk
from privkernels.dp.optimizer import is_sharded

ONE_EACH = {"per_device_train_batch_size": 1}
SAVING = {"save_strategy": "steps", "save_steps": 2, **ONE_EACH}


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
    test_accelerate.check_steps(first=True)
    test_accelerate.check_steps(first=False)
    privacy = pk.Privacy(**test_hf.EXACT, **test_hf.PEOPLE)
    test_hf.assert_exact(test_hf.trainer(privacy, **SAVING), tiny.records())
    (resumed := test_hf.trainer(privacy, **SAVING)).train("out/checkpoint-2")
    assert len(resumed.privacy_engine.accountant) == 4
    test_hf.check_dpo(**ONE_EACH)
    test_lightning.check_steps({}, 4, batch_size=1, devices=2, strategy="ddp")
    sharded()
