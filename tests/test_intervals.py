"""Noised figures against the truth of the population that the held-out units come from."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics as reference

import privkernels as pk
from privkernels.dp.mechanism.statistics import NoisedStatistics
from privkernels.tasks import scores

TRIALS = 40


def classes(rows, draws):
    p = expit(draws.normal(-1.5, 1.5, rows))
    return p, (draws.random(rows) < p).astype(int)


def noised_classes(rows, seed):
    p, y = classes(rows, np.random.default_rng(seed))
    statistics = NoisedStatistics(0.6, 0, pk.NoiseStream(seed))
    return scores.of_classes(np.c_[1 - p, p], y, (p > 0.5) == y, None, statistics, 1)


def check(trials, truth, *, all_given):
    for name, value in truth.items():
        given = [own.intervals[name] for own in trials if name in own.figures]
        assert len(given) == TRIALS or not all_given, name
        assert sum(not low <= value <= high for low, high in given) <= 5, name  # 2 are expected
    for own in trials:
        for name, ends in own.intervals.items():
            assert ends[0] <= own.figures[name] <= ends[1] if ends else name not in own.figures


@pytest.mark.parametrize("rows", [150, 3000])
def test_intervals_of_classes_cover_the_truth(rows):
    p, y = classes(100_000, np.random.default_rng(99))
    truth = {
        "accuracy": reference.accuracy_score(y, p > 0.5),
        "log_loss": reference.log_loss(y, p),
        "recall": reference.recall_score(y, p > 0.5),
        "auc": reference.roc_auc_score(y, p),
        "average_precision": reference.average_precision_score(y, p),
    }
    trials = [noised_classes(rows, seed) for seed in range(TRIALS)]
    check(trials, truth, all_given=rows > 1000)
    ends = [own.intervals.get(name) for own in trials for name in truth.keys() - {"log_loss"}]
    assert all(0 <= low <= high <= 1 for low, high in filter(None, ends))
    assert rows < 1000 or np.ptp(trials[0].intervals["auc"]) < 0.08


@pytest.mark.parametrize("rows", [150, 3000])
def test_intervals_of_numbers_cover_the_truth(rows):
    def trial(seed):
        predicted, errors = np.random.default_rng(seed).normal(0, [0.8, 0.6], (rows, 2)).T
        statistics = NoisedStatistics(0.6, 0, pk.NoiseStream(seed))
        return scores.of_numbers(predicted, predicted + errors, 10, None, statistics, 1)

    check([*map(trial, range(TRIALS))], {"rmse": 6, "r2": 0.64}, all_given=rows > 1000)


def test_a_small_run_publishes_reasons_in_place_of_figures(cli, scratch):
    rows = [f"p{i // 2},{i % 7},{i % 2}" for i in range(60)]
    Path("a.csv").write_text("\n".join(["who,x,label", *rows]))
    schema = {"manifest": 1, "classes": [0, 1], "columns": {"x": {"range": [0, 6]}}}
    Path("s.json").write_text(json.dumps(schema))
    flags = "--unit who --noise-multiplier 4 --accountant rdp --epochs 1 --noise-seed 0"
    found = cli(f"train dpsgd --data a.csv --schema s.json {flags} --out r")
    assert {"test_accuracy", "test_log_loss", "train_examples"} <= found["left_out"].keys()
    assert not found.keys() & found["left_out"].keys()
    assert "left out: too noisy" in Path("r/report.html").read_text()
    assert "test_accuracy" not in pk.compare(["r"])["runs"][0]
