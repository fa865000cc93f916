"""The default graphs of Hugging Face's trainers, language models and captioners."""

import copy
import os
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import flat, relative_error
from safetensors.torch import load_file
from small_runs import train
from torch import nn
from torch.utils.data import DataLoader

import privkernels as pk
from privkernels.dp.cuda_graphs.packs import PackShape
from privkernels.dp.packed.units import UnitRows
from privkernels.models import packing
from privkernels.ops._gpu.capture import GraphRecorder
from privkernels.runtime.capturable import obstacles

hf, peft = pytest.importorskip("transformers", "5.27"), pytest.importorskip("peft")

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
ON_GPU = DEVICE.type != "cpu"
EAGER = "the step runs eagerly"
SIZES = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
    "vocab_size": 20, "initializer_range": 0.2,
}  # fmt: skip

pytestmark = [
    pytest.mark.usefixtures("scratch"),
    pytest.mark.filterwarnings("ignore:noise_generator", "ignore:.*pin_memory", f"error:{EAGER}"),
]


def without_graphs(monkeypatch):
    monkeypatch.setattr(GraphRecorder, "takes", staticmethod(lambda device: False))


def attention_by_offsets(q, k, v, offsets, *_, scale, window_size):
    """Stands in for flash attention, which also knows the rows' ends on the device alone."""
    rows = torch.searchsorted(offsets, torch.arange(len(q)), right=True)
    seen = (rows[:, None] == rows).tril()
    q, k, v = (own.transpose(0, 1) for own in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, seen, scale=scale).transpose(0, 1)


@pytest.fixture
def flash(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(packing, "_flash_dtype", lambda q, v: q.dtype)
        monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", attention_by_offsets)


class LanguageRun:
    """People with one or two rows, of other lengths in every step."""

    def __init__(self, lora=True, **settings):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | settings))
        adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        self.model = (peft.get_peft_model(model, adapter) if lora else model).to(DEVICE).train()
        self.exact = copy.deepcopy(self.model).double()
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self.people, self.draws = [0, 0, 1, 2], np.random.default_rng(0)
        self.rows = [self.row(3) for _ in self.people]
        loader = DataLoader(range(4), 3, collate_fn=self.collate)
        _, optimizer, self.loader = pk.PrivacyEngine().make_private(
            module=self.model, optimizer=torch.optim.SGD(self.trained, 0.0), data_loader=loader,
            noise_multiplier=0.0, max_grad_norm=0.05, units=self.people, rows_per_unit=2,
        )  # fmt: skip
        self.step = pk.PrivateStep(optimizer, pk.NextTokenLosses(self.model, bfloat16=ON_GPU))

    def row(self, length):
        return torch.from_numpy(self.draws.integers(1, 20, length))

    def collate(self, places):
        ids = nn.utils.rnn.pad_sequence([self.rows[place] for place in places], True)
        return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(ids > 0, -100)}

    def assert_exact(self, *lengths):
        self.rows = [self.row(length) for length in lengths]
        loss = self.step(next(iter(self.loader)))
        weights = [p for p in self.exact.parameters() if p.requires_grad]
        losses = [self.exact(ids[None].to(DEVICE), labels=ids[None]).loss for ids in self.rows]
        people = (losses[0] + losses[1]) / 2, *losses[2:]
        each = torch.stack([flat(torch.autograd.grad(own, weights)) for own in people])
        assert (each.norm(dim=1) > 0.05).any()
        expected = (0.05 / each.norm(dim=1)).clamp(max=1) @ each / 3
        tolerance = 0.05 if ON_GPU else 1e-4
        assert relative_error(flat([p.grad for p in self.trained]), expected) < tolerance
        assert loss.item() == pytest.approx(sum(losses).item() / 4, rel=tolerance)


def test_a_pack_replays_on_rows_of_other_lengths(replays, flash, monkeypatch):
    monkeypatch.setenv("PRIVKERNELS_BACKEND", "triton")
    run = LanguageRun()
    for lengths in [(3, 5, 2, 7), (6, 3, 4, 4), (2, 8, 3, 2)]:
        run.assert_exact(*lengths)
    assert run.step.replays == 2


@pytest.mark.skipif(ON_GPU, reason="a real capture refuses the reference's reads")
def test_a_graph_that_keeps_its_first_rows_ends_is_not_used(replays, flash):
    run = LanguageRun()  # on the reference's kernels, which read the offsets into Python
    run.assert_exact(3, 5, 2, 7)
    with pytest.warns(match="other gradients on rows of other lengths"):
        run.assert_exact(6, 3, 4, 4)
    run.assert_exact(2, 8, 3, 2)
    assert not run.step.replays


def test_language_models_that_no_graph_can_hold_say_why(replays, flash):
    with pytest.warns(match="trained embedding take the units one by one"):
        run = LanguageRun(lora=False)
    run.assert_exact(3, 5, 2, 7)
    run = LanguageRun(attention_dropout=1e-9)
    run.assert_exact(3, 5, 2, 7)
    with pytest.warns(match="takes the rows one by one"):
        run.assert_exact(6, 3, 4, 4)
    assert not run.step.replays


def test_filler_rows_complete_any_pack_and_are_never_the_longest():
    draws, shapes = np.random.default_rng(0), set()
    for _ in range(200):
        lengths = draws.integers(1, draws.choice([2, 9, 300]), draws.integers(1, 70))
        rows, ones = [np.ones((2, n), np.int64) for n in lengths], np.ones(len(lengths), np.int64)
        units = UnitRows(rows, ones, np.arange(len(rows)))
        shapes.add(shape := PackShape.around(units))
        pack = shape.filled(units, torch.device("cpu")).pack
        assert (len(pack.ids), len(pack.lengths)) == shape[:2]
        assert 1 <= min(pack.lengths) <= max(pack.lengths) == lengths.max() <= shape.longest
        assert not pack.labelled[len(rows) :].any()
    assert len(shapes) < 150


def trainer_weights(model, data, callbacks=()):
    arguments = hf.TrainingArguments(
        "out", per_device_train_batch_size=8, gradient_accumulation_steps=2, max_steps=8,
        optim="sgd", learning_rate=0.5, use_cpu=not ON_GPU, report_to=[], save_strategy="no",
        disable_tqdm=True,
    )  # fmt: skip
    trainer = pk.private(hf.Trainer)(
        model=copy.deepcopy(model), args=arguments, train_dataset=data, callbacks=[*callbacks],
        privacy=pk.Privacy(noise_multiplier=0.1, accountant="rdp", noise_seed=0),
    )  # fmt: skip
    trainer.train()
    assert len(trainer.privacy_engine.accountant) == 8
    return flat(trainer.model.parameters()).detach(), trainer._steps.step.replays


def assert_trains_as_eagerly(monkeypatch, *arguments):
    got, count = trainer_weights(*arguments)
    without_graphs(monkeypatch)
    torch.testing.assert_close(got, trainer_weights(*arguments)[0], rtol=1e-3, atol=1e-4)
    return count


def bert():
    """With its padded rows."""
    calm = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    data = [
        {"input_ids": ids, "attention_mask": (torch.arange(6) < 3 + i % 4).long(), "labels": i % 2}
        for i, ids in enumerate(torch.randint(20, (64, 6)))
    ]
    return hf.BertForSequenceClassification(hf.BertConfig(**SIZES, **calm)), data


class Sharpen(hf.TrainerCallback):
    def __init__(self, steps):
        self.steps = steps

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step in self.steps:
            model.bert.encoder.layer[0].attention.self.scaling *= 2


def test_a_trainer_replays_the_librarys_loss_and_follows_a_changed_setting(replays, monkeypatch):
    assert assert_trains_as_eagerly(monkeypatch, *bert(), [Sharpen([5])]) > 4


def test_a_model_that_keeps_changing_runs_eagerly(replays):
    with pytest.warns(match="changes from step to step"):
        assert not trainer_weights(*bert(), [Sharpen(range(8))])[1]


@pytest.mark.parametrize("code", ["hook", "backward hook", "patch", "attention"])
def test_a_model_with_the_users_code_gets_no_graph_from_a_trainer(code, replays, monkeypatch):
    model, data = bert()
    if code == "hook":
        model.classifier.register_forward_hook(lambda _, __, logits: logits / 2)
    elif code == "backward hook":
        model.classifier.register_full_backward_hook(lambda *_: None)
    elif code == "patch":
        monkeypatch.setattr(type(model.bert.pooler), "forward", lambda s, h: s.dense(h[:, 0]))
    else:
        sdpa = hf.AttentionInterface()["sdpa"]
        mapping = hf.AttentionInterface._global_mapping
        monkeypatch.setitem(mapping, "sdpa", lambda *args, **kwargs: sdpa(*args, **kwargs))
    with pytest.warns(match="code of your own"):
        assert not trainer_weights(model, data)[1]


@pytest.mark.parametrize("name", ["dpcap", "vip", "synthetic"])
def test_training_on_images_replays(name, replays, monkeypatch):
    def weights(out):
        run = train(name, DEVICE, steps=6, batch_size=8, micro_batch_size=4, out=out)["run"]
        return flat(load_file(f"{run}/model.safetensors").values())

    got = weights("graphed")
    assert len(replays) > 4
    without_graphs(monkeypatch)
    assert relative_error(got, weights("eager")) < 1e-3


@pytest.mark.parametrize(("module", "found"), [("transformers.masking_utils", 0), ("mine", 1)])
def test_only_waits_that_a_capture_skips_are_excused(module, found):
    scope = {"__name__": module, "warn": warnings.warn}
    with obstacles(torch.device("cpu")) as seen:
        exec("warn('called a synchronizing CUDA operation')", scope)
    assert len(seen) == found
