"""Loading a state refunds no attempt."""

import copy
import io
import os
import pickle
import warnings

import pytest
import torch
from torch import nn

import privkernels as pk
from privkernels.runtime import storage
from privkernels.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*attempts? (was|were) rejected")
X = torch.randn(48, 3, generator=torch.Generator().manual_seed(0))
BOUNDED = {"sigma": 1.0, "gamma": 1.0, "threshold": 8, "threshold_epsilon": 2.0, "ceiling": 0.9}
DELTA = 1e-3


def optimizer(steps=0, **changes):
    model = nn.Linear(3, 1)
    settings = {"records": 48, "batch_size": 4, "attempts": 10, "stream": pk.NoiseStream(0)}
    inner = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    return advanced(pk.PDSGD(inner, model, **settings | BOUNDED | changes), steps)


def advanced(wrapper, steps):
    for _ in range(steps):
        wrapper.step(lambda rows: wrapper._model(X[rows]).mean())
    return wrapper


def test_a_fused_optimizer_moves_each_weight_by_its_own_gradient():
    """Under vmap a gradient may have another layout than its weight."""
    model = nn.Linear(3, 2, bias=False)
    before, inner = (
        model.weight.detach().clone(),
        torch.optim.SGD(model.parameters(), 1, fused=True),
    )
    wrapper = pk.PDSGD(
        inner, model, records=48, batch_size=4, attempts=1, sigma=1.0, gamma=1e9, threshold=2,
        group=3, stream=pk.NoiseStream(0),
    )  # fmt: skip
    assert wrapper.step(lambda rows: (X[rows][..., None] * model.weight.T).square().mean())
    torch.testing.assert_close(before - model.weight, model.weight.grad)


def saved(wrapper):
    torch.save(wrapper.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def totals_only(wrapper):
    return {key: value for key, value in saved(wrapper).items() if key != "tallies"}


def assert_left(wrapper, attempts):
    advanced(wrapper, attempts)
    with pytest.raises(pk.PrivacyError, match="all 10 attempts"):
        advanced(wrapper, 1)


@pytest.mark.filterwarnings("error:.*privacy")
@pytest.mark.parametrize("before", [0, 3])
def test_an_older_state_restores_the_optimizer_but_not_the_budget(before):
    wrapper = optimizer(before)
    state, bound = saved(wrapper), wrapper.privacy(DELTA)
    accepted = advanced(wrapper, 4).accepted
    for _ in range(2):
        wrapper.load_state_dict(state)
        assert (wrapper.attempted, wrapper.accepted) == (before + 4, accepted)
    torch.testing.assert_close(saved(wrapper)["optimizer"]["state"], state["optimizer"]["state"])
    assert_left(wrapper, 6 - before)
    assert wrapper.privacy(DELTA) == bound


def test_attempts_of_two_optimizers_add_up_once():
    first, second = optimizer(3), optimizer(2)
    second.load_state_dict(saved(first))
    assert second.attempted == 5
    second.load_state_dict(saved(advanced(first, 1)))
    first.load_state_dict(saved(advanced(second, 1)))
    assert first.attempted == second.attempted == 7
    assert first.accepted == second.accepted
    resumed = optimizer()
    resumed.load_state_dict(saved(first))
    assert_left(resumed, 3)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_makes_attempts_of_its_own(clone):
    wrapper = optimizer(2)
    twin = advanced(clone(wrapper), 3)
    advanced(wrapper, 3).load_state_dict(saved(twin))
    assert_left(wrapper, 2)


def test_a_forked_process_makes_attempts_of_its_own(monkeypatch):
    wrapper = optimizer()
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        child = object.__new__(pk.PDSGD)
        vars(child).update(vars(wrapper))
        state = saved(advanced(child, 3))
    advanced(wrapper, 3).load_state_dict(state)
    assert_left(wrapper, 4)


def test_epsilon_covers_attempts_beyond_the_budget():
    wrapper = optimizer(7)
    wrapper.load_state_dict(saved(optimizer(6)))
    assert wrapper.privacy(DELTA) == optimizer(attempts=13).privacy(DELTA)
    wrapper.load_state_dict(saved(wrapper))
    assert_left(wrapper, 0)
    with pytest.raises(ValueError, match="7 of 5"):
        optimizer(attempts=5).load_state_dict(saved(optimizer(7)))


@pytest.mark.parametrize(
    "other",
    [{"gamma": 50.0}, {"threshold": 1}, {"candidates": 9}, {"counting": "simple"},
     {"threshold_epsilon": None}, {"ceiling": 1.0}, {"sketch_rank": 1},
     {"target_rejection": 0.3, "ceiling": 1.0}],
)  # fmt: skip
def test_attempts_under_other_settings_leave_no_epsilon(other):
    wrapper, heir = optimizer(), optimizer()
    clean = saved(wrapper)
    wrapper.load_state_dict(saved(optimizer(0, **other)))
    assert wrapper.privacy(DELTA)
    with pytest.warns(UserWarning, match="will raise"):
        wrapper.load_state_dict(saved(optimizer(1, **other)))
    with pytest.warns(UserWarning, match="will raise"):
        wrapper.load_state_dict(clean)
    with pytest.warns(UserWarning, match="will raise"):
        heir.load_state_dict(saved(advanced(wrapper, 1)))
    for tainted in (wrapper, heir):
        with pytest.raises(pk.PrivacyError, match="a loaded state"):
            tainted.privacy(DELTA)


def test_sigma_and_the_budget_may_change():
    wrapper = optimizer()
    wrapper.load_state_dict(saved(optimizer(4, sigma=0.1, attempts=4)))
    assert wrapper.privacy(DELTA) == optimizer().privacy(DELTA)
    assert_left(wrapper, 6)


def test_states_with_only_totals():
    source, wrapper = optimizer(2), optimizer(1)
    early, late = totals_only(source), totals_only(advanced(source, 3))
    for state, attempted in ((early, 3), (late, 6), (early, 6)):
        with pytest.warns(UserWarning, match="does not record its settings"):
            wrapper.load_state_dict(state)
        assert wrapper.attempted == attempted
    assert wrapper.privacy(DELTA) == source.privacy(DELTA)
    with pytest.warns(UserWarning, match="another gamma"):
        wrapper.load_state_dict(early | {"gamma": 50.0})
    with pytest.raises(pk.PrivacyError, match="another gamma"):
        wrapper.privacy(DELTA)
    assert_left(wrapper, 4)


def test_a_run_resumes_from_a_checkpoint_with_only_totals(scratch, monkeypatch):
    def run(out, **options):
        recipe = {"model": "mlp", "epochs": 2, "batch_size": 100, "noise_seed": 0}
        metrics = pk.train(pk.PDSGDConfig(**recipe, **BOUNDED, candidates=10, out=out, **options))
        return {**metrics, "run": None}

    def interrupted(self, index, step=Trainer.step):
        if index == self.steps - 2:
            raise KeyboardInterrupt
        return step(self, index)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run("broken")
    state = storage.load(path := "broken/private/checkpoint.safetensors")
    del state["method"]["wrapper"]["tallies"]
    state["method"]["wrapper"]["optimizer"] = None
    storage.save(state, path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*privacy")
        assert run("broken", resume=True) == run("whole")
