import accelerate
import pytest
import torch
import torch.nn.functional as F
from integrations import tiny
from integrations.test_lightning import DATA, Model, loss
from oracle import flat, relative_error
from torch.utils.data import DataLoader

import privkernels as pk


def check_steps(first, accumulation=1):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model, before = Model().net, Model()
    loader = DataLoader(DATA, 4 // accelerator.num_processes if first else 4, shuffle=True)
    parts = model, torch.optim.SGD(model.parameters(), 0.5), loader
    parts = accelerator.prepare(*parts) if first else parts
    parts = (engine := pk.PrivacyEngine()).make_private(
        **dict(zip(("module", "optimizer", "data_loader"), parts, strict=True)),
        noise_multiplier=0.0,
        max_grad_norm=tiny.BOUND,
    )
    wrapped, optimizer, loader = parts if first else accelerator.prepare(*parts)
    pieces = pk.BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=2, optimizer=optimizer
    )
    with tiny.drawn() as draws, pieces as batches:
        for batch in batches if accelerator.num_processes == accumulation == 1 else loader:
            with accelerator.accumulate(wrapped):
                accelerator.backward(F.cross_entropy(wrapped(batch["x"]), batch["y"]))
                optimizer.step()
                optimizer.zero_grad()
    assert engine.accountant.history == [(0, 1 / 3, 3)]
    change = (flat(model.parameters()) - flat(before.parameters())).detach()
    assert relative_error(change, tiny.expected_change(before, DATA, draws, 4, loss)) < 1e-5


@pytest.mark.parametrize("first", [True, False])
def test_prepare_before_or_after(first):
    with pytest.raises(pk.PrivacyError, match="BatchMemoryManager"):
        check_steps(first, accumulation=2)
    check_steps(first)
