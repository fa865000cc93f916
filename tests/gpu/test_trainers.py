"""Whole runs on a real card. Without one, tests/simulated stands in."""

import os

import pytest
import torch
from safetensors.torch import load_file
from small_runs import images, train  # noqa: F401
from torch import nn

import privkernels as pk
from privkernels import methods
from privkernels.runtime import transfer

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))

pytestmark = [
    pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a GPU"),
    pytest.mark.usefixtures("images"),
    pytest.mark.filterwarnings("error:.*one example at a time", "error:.*could not be replayed"),
]


@pytest.fixture(autouse=True)
def _as_in_a_users_program():
    torch.set_default_device(None)
    yield
    torch.set_default_device(DEVICE)


@pytest.mark.parametrize("name", methods.CONFIGS)
def test_every_method_trains_in_bfloat16(name):
    weights = load_file(f"{train(name, DEVICE, bfloat16=True)['run']}/model.safetensors")
    assert all(weight.isfinite().all() for weight in weights.values())


def test_dpsgd_trains_as_on_the_cpu():
    runs = [train("dpsgd", device, out=device)["run"] for device in (DEVICE.type, "cpu")]
    weights = (load_file(f"{run}/model.safetensors") for run in runs)
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)  # a step of the noise's grid


def test_a_prefetched_batch_outlives_the_next_ones_copy():
    busy, sums = torch.ones(4096, 4096, device=DEVICE), []
    for value in range(8):
        batch = transfer.prefetched(torch.full((2**22,), float(value)), busy.device)
        busy @ busy  # so that the host runs ahead
        sums.append(batch.mean())
    assert torch.stack(sums).tolist() == [*range(8)]


def test_pdsgd_replays():
    audit = pk.audit_deniability(train("pdsgd", DEVICE, gamma=1e9, model="cnn")["run"])
    assert audit["verified"]
    assert audit["accepted_steps"]


def test_hugging_faces_trainer_learns_in_bfloat16_on_padded_batches():
    hf = pytest.importorskip("transformers", "5.27")
    config = hf.GPT2Config(vocab_size=64, n_positions=256, n_embd=128, n_head=2, n_layer=2)
    texts = [torch.arange(length) % 7 + 1 for length in range(128, 256)]

    def collate(rows):
        ids = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(ids > 0, -100)}

    arguments = hf.TrainingArguments(
        "out", per_device_train_batch_size=16, max_steps=24, learning_rate=3e-3, bf16=True,
        report_to=[], save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    trainer = pk.private(hf.Trainer)(
        model=hf.GPT2LMHeadModel(config), args=arguments, data_collator=collate,
        train_dataset=[{"input_ids": text} for text in texts],
        privacy=pk.Privacy(noise_multiplier=0.3, accountant="rdp"),
    )  # fmt: skip
    trainer.train()
    with torch.no_grad():
        ids = texts[0][None].to(trainer.model.device)
        assert trainer.model.eval()(ids, labels=ids).loss < 3  # 4.2 untrained
    assert len(trainer.privacy_engine.accountant) == 24
