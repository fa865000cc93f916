import numpy as np
import pytest
import torch
from scipy import stats

import privkernels as pk
from privkernels.methods.hamp.step import ranks_alone, smoothing_for
from privkernels.methods.registry import method_of, prepare
from privkernels.training.setup import Given


@pytest.fixture
def noise():
    """Random labels: whatever is learned of them is memorised."""
    draws = np.random.default_rng(0)
    return draws.normal(size=(200, 200)), draws.integers(4, size=200)


def trained(config, arrays):
    setup = prepare(config, Given(data=arrays, test_data=arrays))
    return method_of(config).trainer(setup.config, setup.train).fit().objective, setup.train


def test_selena_labels_a_record_only_with_models_that_never_saw_it(noise):
    assert trained(pk.PlainConfig(epochs=20), noise)[1].accuracy(512) > 0.95
    method, task = trained(pk.SelenaConfig(epochs=20, submodels=5, left_out=2), noise)
    assert torch.allclose(method.soft_labels.sum(1), torch.ones(200))
    assert (method.soft_labels.argmax(1) == task.y).float().mean() < 0.4
    assert task.accuracy(512) < 0.4


def test_advreg_keeps_its_reference_out_and_lowers_confidence(noise):
    def confidence(weight):
        method, task = trained(pk.AdvRegConfig(epochs=40, adversary_weight=weight), noise)
        assert len(method._reference) == 40
        assert task[method._reference].accuracy(512) < 0.5
        return task[method._rows].outputs(512).softmax(1).amax(1).mean()

    assert confidence(30) < confidence(1e-6) - 0.1


def test_hamp_answers_with_ranks_alone(noise):
    smoothing = smoothing_for(0.8, 30)
    assert stats.entropy(np.eye(30)[0] * (1 - smoothing) + smoothing / 30) == pytest.approx(
        0.8 * np.log(30)
    )
    method, task = trained(pk.HampConfig(epochs=20), noise)
    answers, reordered = (
        ranks_alone(method.config, t) for t in (task, task[np.arange(199, -1, -1)])
    )
    assert torch.equal(answers.argsort(1), task.outputs(512).argsort(1))
    assert torch.equal(answers.sort(1).values, reordered.sort(1).values)
