import copy
import dataclasses
import pickle
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics
from integrations import tiny
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    SpikeDetection,
    StochasticWeightAveraging,
    WeightAveraging,
)
from oracle import flat, relative_error
from torch import nn
from torch.utils.data import DataLoader

import privkernels as pk
from privkernels.integrations.steps import PrivateSteps
from privkernels.lightning import DPLightningDataModule, PrivacyCallback

pytestmark = [
    pytest.mark.usefixtures("scratch"),
    pytest.mark.filterwarnings("ignore:noise_generator is seeded", "ignore:.*many workers"),
]
QUIET = {
    "accelerator": "cpu", "logger": False, "enable_progress_bar": False,
    "enable_model_summary": False,
}  # fmt: skip
NOISY = pk.Privacy(noise_multiplier=1, accountant="rdp")
DRAWS = torch.Generator().manual_seed(0)
DATA = [{"x": torch.randn(3, generator=DRAWS), "y": i % 2, "who": f"p{i % 7}"} for i in range(12)]


def loss(model, batch):
    return F.cross_entropy(model.net(batch["x"].to(model.dtype)), torch.as_tensor(batch["y"]))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))

    def training_step(self, batch, _):
        return loss(self, batch)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # which makes Lightning take its loader
        return torch.optim.SGD(self.parameters(), 0.5)


def fit(privacy, model=None, callbacks=(), path=None, batch_size=2, **changes):
    settings = {"accumulate_grad_batches": 2, "max_epochs": 2, **QUIET, **changes}
    own = PrivacyCallback(privacy)
    trainer = lightning.Trainer(
        callbacks=[own, *callbacks], enable_checkpointing=bool(callbacks), **settings
    )
    trainer.fit(model or Model(), DataLoader(DATA, batch_size, shuffle=True), ckpt_path=path)
    return own.privacy_engine


def check_steps(people, batch, **changes):
    model = Model()
    before = copy.deepcopy(model)
    privacy = pk.Privacy(noise_multiplier=0.0, max_grad_norm=tiny.BOUND, noise_seed=0, **people)
    with tiny.drawn() as draws:
        ledger = fit(privacy, model, **changes).accountant
    units = 7 if people else 12
    assert ledger.history == [(0, batch / units, 2 * -(-units // batch))]
    assert (len(draws), ledger.caveats) == (len(ledger), {"seeded"})
    change = (flat(model.parameters()) - flat(before.parameters())).detach()
    assert relative_error(change, tiny.expected_change(before, DATA, draws, batch, loss)) < 1e-5


@pytest.mark.parametrize("people", [{}, {"unit": "who", "rows_per_unit": 2}])
def test_it_takes_dp_sgds_steps(people):
    check_steps(people, 4)


def test_a_tensor_as_the_data_set():
    (model := Model()).training_step = lambda x, *_: model.net(x).square().mean()
    own = PrivacyCallback(NOISY)
    trainer = lightning.Trainer(callbacks=[own], max_steps=1, enable_checkpointing=False, **QUIET)
    trainer.fit(model, DataLoader(torch.eye(3), 2))
    assert len(own.privacy_engine.accountant) == 1


class Crash(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3:
            raise ZeroDivisionError


def saving(folder, steps, **options):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=steps, **options)


def test_correlated_noise_resumes():
    privacy = pk.Privacy(8, noise="correlated", unit="who")
    with pytest.raises(ZeroDivisionError):
        fit(privacy, callbacks=[saving("saved", 2), Crash()])
    resumed = fit(privacy, path="saved/step=2.ckpt")
    assert (len(resumed.accountant.runs), len(resumed.accountant)) == (1, 4)
    assert 7.9 < resumed.get_epsilon(1e-5) <= 8


@pytest.mark.filterwarnings("ignore:.*other steps")
def test_later_steps_that_were_saved_stay_charged():
    both = saving("full", 2), saving("weights", 1, save_weights_only=True)
    with pytest.raises(ZeroDivisionError):
        fit(NOISY, callbacks=[*both, Crash()])
    assert len(fit(NOISY, path="full/step=2.ckpt", default_root_dir="elsewhere").accountant) == 7
    again = Model.load_from_checkpoint("weights/step=1.ckpt")
    assert len(fit(NOISY, again, max_epochs=1).accountant) == 6


@pytest.mark.filterwarnings("ignore:.*other steps")
def test_an_average_of_the_weights_keeps_what_was_spent():
    fit(NOISY, callbacks=[saving("saved", 3), WeightAveraging()], max_epochs=1)
    again = Model.load_from_checkpoint("saved/step=3.ckpt")
    assert len(fit(NOISY, again, max_epochs=1).accountant) == 6


def test_resuming():
    privacy = pk.Privacy(8, accountant="rdp")
    whole = fit(privacy, callbacks=[saving("saved", 2)])
    assert 7.9 < whole.get_epsilon(1e-5) <= 8
    with pytest.warns(UserWarning, match="4 other steps"):
        assert len(fit(privacy, path="saved/step=2.ckpt").accountant) == 10
    for step in (2, 4):
        Path("privacy-ledger.json").unlink()  # as if the run had stopped there
        resumed = fit(privacy, path=f"saved/step={step}.ckpt")
        assert resumed.accountant.history == whole.accountant.history


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"gradient_clip_val": 1}, "gradient_clip_val"),
        ({"reload_dataloaders_every_n_epochs": 1}, "reload"),
        ({"limit_train_batches": 3}, "one whole Poisson batch"),
        ({"precision": "16-true"}, "precision"),
        ({"callbacks": [SpikeDetection()]}, "SpikeDetection"),
    ],
)
def test_refusals(changes, cause):
    with pytest.raises(pk.PrivacyError, match=cause):
        fit(pk.Privacy(noise_multiplier=1), **changes)


class Logging(Model):
    plateau = None

    def training_step(self, batch, _):
        self.log("loss", found := loss(self, batch), on_epoch=True, batch_size=1)
        return found

    def on_train_epoch_end(self):
        self.log("total", 1.0)

    def validation_step(self, batch, _):
        self.log("held", loss(self, batch), batch_size=1)

    test_step = validation_step

    def val_dataloader(self):
        return DataLoader([record | {"x": -record["x"]} for record in DATA], 12)

    def configure_optimizers(self):
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(own := super().configure_optimizers())
        return [own], [{"scheduler": plateau, "monitor": self.plateau or "held"}]


def test_what_a_step_logs_is_pointed_out():
    watching = EarlyStopping("held"), ModelCheckpoint(monitor="held", filename="{epoch}-{held}")
    with pytest.warns(UserWarning, match="loss: what training_step logs has no noise"):
        fit(NOISY, model := Logging(), watching, max_epochs=1)
    assert {"loss", "held", "epsilon"} <= model.trainer.callback_metrics.keys()
    with pytest.raises(pk.PrivacyError, match="shares rows"):
        model.trainer.test(model, DataLoader(DATA, sampler=[3]))


@pytest.mark.filterwarnings("ignore:.*has no noise")
@pytest.mark.parametrize(
    ("callback", "plateau"),
    [
        (ModelCheckpoint(monitor="loss"), None),
        (ModelCheckpoint(filename="{epoch}-{loss_epoch:.2f}"), None),
        (EarlyStopping("total"), None),
        (ModelCheckpoint(), "loss_step"),
    ],
)
def test_nothing_goes_by_what_is_logged_in_training(callback, plateau):
    (model := Logging()).plateau = plateau
    with pytest.raises(pk.PrivacyError, match="is logged during training"):
        fit(NOISY, model, [callback])
    assert not [*Path().rglob("*.ckpt")]


class Keeping(Logging):
    """It keeps a metric of the training data, and some rows."""

    def __init__(self, rows=None):
        super().__init__()
        self.save_hyperparameters()
        self.seen = torchmetrics.MeanMetric()

    def training_step(self, batch, _):
        self.rows, found = [batch["x"]], loss(self, batch)
        self.seen.update(found.detach().nan_to_num())
        return found

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            twin = copy.deepcopy(self)
            assert twin._LightningModule__to_tensor.__self__ is twin
            self.log("seen", self.figure(self.seen))


@pytest.mark.filterwarnings("ignore:.*has no noise")
@pytest.mark.parametrize("figure", [lambda m: m, lambda m: m.compute().item()])
def test_a_figure_of_the_training_data_that_validation_logs(figure):
    (model := Keeping()).figure = figure
    with pytest.raises(pk.PrivacyError, match="monitors 'seen'"):
        fit(NOISY, model, [ModelCheckpoint(monitor="seen")])
    del model.figure
    assert (model.seen.weight > 0, torch.is_tensor(model.rows[0])) == (True, True)
    assert b"privkernels" not in (pickled := pickle.dumps(model))
    assert (pickle.loads(pickled).seen.mean_value, pickle.loads(pickled).rows) == (0, [None])


def test_training_data_among_the_hyperparameters():
    with pytest.raises(pk.PrivacyError, match=r"ignore=\['rows'\]"):
        fit(NOISY, Keeping({"train": DATA}))


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_brings_its_ledger_to_another_machine(weights_only, monkeypatch):
    fit(NOISY, callbacks=[saving("saved", 3, save_weights_only=weights_only)], max_epochs=1)
    monkeypatch.setenv("XDG_STATE_HOME", "another-machine")
    model = Model.load_from_checkpoint("saved/step=3.ckpt")
    assert len(fit(NOISY, model, max_steps=1).accountant) == 4


def test_averaging_leaves_frozen_statistics_alone():
    (model := Model()).net[1] = norm = pk.freeze_batch_norm(nn.BatchNorm1d(4))
    norm.running_mean += 1
    engine = fit(NOISY, model, [StochasticWeightAveraging(0.01, swa_epoch_start=1)])
    assert (len(engine.accountant), norm.running_mean.tolist()) == (6, [1] * 4)


def test_a_learning_rate_that_is_set_from_the_loss():
    class Adaptive(Model):
        def training_step(self, batch, _):
            found = loss(self, batch)
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.1 * found.item()
            return found

    with pytest.raises(pk.PrivacyError, match="learning rate"):
        fit(NOISY, Adaptive())


def test_a_loader_with_its_own_iteration():
    class Scaling(DataLoader):
        def __iter__(self):
            return (batch | {"x": batch["x"] / 255} for batch in super().__iter__())

    trainer = lightning.Trainer(callbacks=[PrivacyCallback(NOISY)], max_epochs=1, **QUIET)
    with pytest.raises(pk.PrivacyError, match="own __iter__"):
        trainer.fit(Model(), Scaling(DATA, 2))


def test_trust_loop():
    class ThroughNumPy(Model):
        def training_step(self, batch, _):
            return loss(self, batch | {"x": torch.tensor(batch["x"].numpy())})

    with pytest.raises(pk.PrivacyError, match="trust_loop"):
        fit(NOISY, ThroughNumPy(), max_epochs=1)
    engine = fit(dataclasses.replace(NOISY, trust_loop=True), ThroughNumPy(), max_epochs=1)
    assert "trust_loop=True" in engine.statement()


def test_validation_on_the_training_data_is_refused_before_any_step():
    (model := Logging()).val_dataloader = lambda: DataLoader(DATA[:4])
    with pytest.raises(pk.PrivacyError, match="shares rows"):
        fit(NOISY, model, num_sanity_val_steps=0)
    assert model.trainer.global_step == 0


@pytest.mark.parametrize("package", [lightning, pytorch_lightning])
def test_opacuss_way(package):
    engine = pk.PrivacyEngine()

    class Data(package.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(DATA, 4)

    class Own(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Model().net

        def training_step(self, batch, _):
            return loss(self, batch)

        def configure_optimizers(self):
            return engine.make_private(
                module=self,
                optimizer=torch.optim.SGD(self.parameters(), 0.5),
                data_loader=self.trainer.datamodule.train_dataloader(),
                noise_multiplier=0.0,
                max_grad_norm=tiny.BOUND,
            )[1]

    model, before = Own(), Own()
    with tiny.drawn() as draws:
        trainer = package.Trainer(max_epochs=2, enable_checkpointing=False, **QUIET)
        trainer.fit(model, DPLightningDataModule(Data()))
    assert engine.accountant.history == [(0, 1 / 3, 6)]
    change = (flat(model.parameters()) - flat(before.parameters())).detach()
    assert relative_error(change, tiny.expected_change(before, DATA, draws, 4, loss)) < 1e-5


def test_an_optimizer_that_evaluates_the_loss_again_is_refused():
    model = Model()
    model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters())
    with pytest.raises(pk.PrivacyError, match="LBFGS"):
        fit(NOISY, model)


class Validated(Model):
    def validation_step(self, batch, _):
        self.log("score", loss(self, batch))

    def val_dataloader(self):
        return DataLoader([{"x": torch.ones(3), "y": 0}])


CHECKPOINTS = {
    "after a step": lambda: ([saving("saved", 1)], {}),
    "after an epoch": lambda: ([ModelCheckpoint("saved", save_top_k=-1)], {}),
    "after validation": lambda: (
        [ModelCheckpoint("saved", save_top_k=-1, save_on_train_epoch_end=False)], {}
    ),
    "within a step": lambda: (
        [ModelCheckpoint("saved", "{epoch}{step}", save_top_k=-1)], {"val_check_interval": 3}
    ),
}  # fmt: skip


@pytest.mark.parametrize(
    "changes", [{}, {"batch_size": 1}, {"batch_size": 3}, {"accumulate_grad_batches": 6}]
)
@pytest.mark.parametrize("when", CHECKPOINTS)
def test_a_resumed_run_plans_for_the_steps_that_it_takes(when, changes, monkeypatch):
    callbacks, settings = CHECKPOINTS[when]()
    fit(NOISY, Validated(), callbacks, **settings)
    planned, begin = [], PrivateSteps.begin
    monkeypatch.setattr(
        PrivateSteps, "begin", lambda *a, **k: planned.append(a[2]) or begin(*a, **k)
    )
    paths = sorted(Path("saved").glob("*.ckpt"))
    assert len(paths) >= 2
    for path in paths[:4]:
        fit(NOISY, model := Validated(), path=path, max_epochs=3, **settings, **changes)
        assert model.trainer.global_step == planned[-1]
        assert changes or planned[-1] == 9
        if when == "after a step" and path.stem == "step=3" and changes == {"batch_size": 3}:
            assert planned[-1] == 3 + 2 * 2  # two whole epochs follow the first one's last step


def test_no_step_goes_beyond_the_planned_ones():
    class Longer(lightning.Callback):
        def on_train_epoch_end(self, trainer, _):
            trainer.fit_loop.max_epochs += 1

    with pytest.raises(pk.PrivacyError, match="chosen for 6 steps"):
        fit(pk.Privacy(8, accountant="rdp"), callbacks=[Longer()])


def test_a_callback_works_again_after_an_error_within_a_step():
    own, settings = PrivacyCallback(NOISY), {"max_steps": 2, "enable_checkpointing": False, **QUIET}
    (model := Model()).on_before_optimizer_step = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        lightning.Trainer(callbacks=[own], **settings).fit(model, DataLoader(DATA, 4))
    del model.on_before_optimizer_step
    lightning.Trainer(callbacks=[own], **settings).fit(model, DataLoader(DATA, 4))
    assert len(own.privacy_engine.accountant) == 3


def test_ending_an_epoch_from_its_next_batch_is_refused_by_name():
    (model := Model()).on_train_batch_start = lambda _, index: -1 if index == 2 else None
    with pytest.raises(pk.PrivacyError, match="on_train_batch_start ended the epoch"):
        fit(NOISY, model)
