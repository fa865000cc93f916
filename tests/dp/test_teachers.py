"""Other models that a loss uses, and data sets that hold each record several times."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import privkernels as pk

X = torch.randn(200, 6, generator=torch.Generator().manual_seed(0))
RATE, STEPS = 0.1, 10


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


def private(data, **options):
    model, engine = network(), pk.PrivacyEngine(accountant="rdp")
    return engine, *engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=DataLoader(data, 20),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        **options,
    )


def fit(teacher, own_loop=True, **options):
    engine, model, optimizer, loader = private(TensorDataset(X), **options)

    def losses(batch):
        with torch.no_grad():
            targets = teacher(batch[0])
        return F.mse_loss(model(batch[0]), targets, reduction="none").mean(1)

    step = None if own_loop else pk.PrivateStep(optimizer, losses)
    for batch in loader:
        if step:
            step(batch)
        else:
            optimizer.zero_grad()
            losses(batch).mean().backward()
            optimizer.step()
    return engine, model.eval()


def epsilon_of(runs):
    return pk.get_epsilon(
        noise_multiplier=1.0, sample_rate=RATE, steps=runs * STEPS, delta=1e-5, accountant="rdp"
    )


@pytest.mark.parametrize("own_loop", [True, False])
@pytest.mark.parametrize("reloaded", [False, True])
def test_a_private_teacher_is_charged_once(own_loop, reloaded):
    engine, teacher = fit(network(), own_loop)
    if reloaded:
        weights, teacher = teacher.state_dict().values(), network()
        teacher.load_state_dict(dict(zip(teacher.state_dict(), weights, strict=True)))
    assert fit(teacher, own_loop)[0].get_epsilon(1e-5) == pytest.approx(epsilon_of(2))
    assert engine.get_epsilon(1e-5) == pytest.approx(epsilon_of(1))


@pytest.mark.parametrize("form", ["functional", "compiled", "scripted"])
def test_a_teacher_in_another_form_is_charged(form):
    weights, teacher = fit(network())[1].state_dict().values(), network()
    state = dict(zip(teacher.state_dict(), weights, strict=True))
    if form == "functional":
        engine, _ = fit(lambda x: torch.func.functional_call(teacher, state, (x,)))
    else:
        teacher.load_state_dict(state)
        compiled = torch.compile(teacher, backend="eager") if form == "compiled" else None
        engine, _ = fit(torch.jit.script(teacher) if compiled is None else compiled, own_loop=False)
    assert engine.get_epsilon(1e-5) == pytest.approx(epsilon_of(2))


@pytest.mark.parametrize("own_loop", [True, False])
@pytest.mark.parametrize("form", ["folder", "pickle"])
def test_a_teacher_from_another_machine_is_charged(own_loop, form, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=2, vocab_size=8)
    tokens = (X > 0).long()
    trainer = pk.private(transformers.Trainer)(
        model=transformers.GPT2LMHeadModel(config),
        args=transformers.TrainingArguments(
            tmp_path / "run", per_device_train_batch_size=20, max_steps=3, use_cpu=True
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
        privacy=pk.Privacy(noise_multiplier=1.0, accountant="rdp"),
    )
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    torch.save(trainer.model, stored := io.BytesIO())
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))
    if form == "folder":
        teacher = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "saved").eval()
    else:
        teacher = torch.load(io.BytesIO(stored.getvalue()), weights_only=False).eval()
    engine, _ = fit(lambda x: teacher((x > 0).long()).logits[:, -1, :2], own_loop)
    assert len(engine.accountant) == STEPS + 3


def test_a_teacher_cannot_take_a_trainer_past_its_total(tmp_path):
    transformers = pytest.importorskip("transformers")
    teacher = fit(network())[1]

    class Distiller(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                targets = teacher(inputs["input"])
            return F.mse_loss(model(inputs["input"]), targets)

    trainer = pk.private(Distiller)(
        model=network(),
        args=transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=20, max_steps=2, use_cpu=True
        ),
        train_dataset=[{"input": row} for row in X],
        privacy=pk.Privacy(epsilon=8),
    )
    with pytest.raises(pk.PrivacyError, match="past epsilon"):
        trainer.train()


def test_a_teacher_that_is_a_frozen_part_of_the_model_is_within_the_total(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Pair(nn.Module):
        def __init__(self, teacher):
            super().__init__()
            self.student, self.teacher = network(), teacher.requires_grad_(False)

        def forward(self, input):
            return {"loss": F.mse_loss(self.student(input), self.teacher(input))}

    trainer = pk.private(transformers.Trainer)(
        model=Pair(fit(network())[1]),
        args=transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=20, max_steps=2, use_cpu=True
        ),
        train_dataset=[{"input": row} for row in X],
        privacy=pk.Privacy(epsilon=8, delta=1e-5),
    )
    teachers_steps = len(trainer.privacy_engine.accountant)
    trainer.train()
    assert len(trainer.privacy_engine.accountant) == teachers_steps + 2 > 2
    assert 7.9 < trainer.privacy_engine.get_epsilon(1e-5) <= 8


def test_a_teacher_of_other_people_is_charged_only_by_later_runs():
    engine, student = fit(fit(network())[1], other_people=True)
    assert engine.get_epsilon(1e-5) == pytest.approx(epsilon_of(1))
    assert fit(student)[0].get_epsilon(1e-5) == pytest.approx(epsilon_of(3))


class Stretched(Dataset):
    def __init__(self, repeats, jitter):
        self.rows, self.repeats, self.jitter = X, repeats, jitter

    def __len__(self):
        return int(self.repeats * len(X))

    def __getitem__(self, index):
        return X[index % len(X)] + self.jitter * torch.randn(6)


@pytest.mark.parametrize("jitter", [0, 0.1])
@pytest.mark.parametrize("repeats", [2, 3.515, 50])
def test_a_data_set_that_goes_round_its_records_is_refused(repeats, jitter):
    with pytest.raises(pk.PrivacyError, match="same record"):
        private(Stretched(repeats, jitter))
    private(Stretched(repeats, jitter), units=[i % len(X) for i in range(int(repeats * len(X)))])
    private(Stretched(1, jitter))
    with pytest.raises(pk.PrivacyError, match="same record"):
        private(Subset(Stretched(repeats, jitter), range(300)))
