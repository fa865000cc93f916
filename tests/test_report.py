"""What a run's report tells a privacy officer."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm

import privkernels as pk
from privkernels.audit.membership import findings, roc
from privkernels.data.manifest import Manifest
from privkernels.dp.accounting.attacks import EPSILONS, attack_curve
from privkernels.dp.accounting.composition import privacy_profile
from privkernels.report import runs
from privkernels.report.page import today
from privkernels.tasks import importance

pytestmark = pytest.mark.usefixtures("scratch")


def curve(*entry):
    return np.array(attack_curve(EPSILONS, privacy_profile((entry,)))).T


@pytest.mark.parametrize("mu", [0.3, 2.0])
def test_the_attack_curve_lies_just_above_a_gaussian_mechanisms(mu):
    false, true = curve(1 / mu, 1.0, 1)
    exact = norm.cdf(norm.ppf(false) + mu)
    assert (exact <= true).all()
    assert (true < 1.03 * exact + 1e-6).all()


def test_a_short_run_at_a_large_epsilon_shows_at_low_rates():
    """One sampled step, whose best attack is a threshold. At even odds it looks harmless."""
    false, true = curve(0.3, 0.1, 1)
    exact = 0.9 * false + 0.1 * norm.cdf(norm.ppf(false) + 1 / 0.3)
    assert (exact <= true).all()
    assert true[2] > 50 * false[2]
    assert (true - false).max() < 0.1


def test_the_first_screen(cli):
    rows = [f"p{i // 2},{i % 50},{i % 3},{['no', 'yes'][i % 50 > 24]}" for i in range(1200)]
    Path("a.csv").write_text("\n".join(["patient,age,<i>,sick", *rows]))
    line = "train dpsgd --data a.csv --label sick --unit patient --epsilon 8 --epochs 3"
    metrics = cli(f"{line} --out r")
    page = Path("r/report.html").read_text()
    answers = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", page.partition("<h2>")[0]))
    found = np.ceil(1000 * dict(metrics["attack_curve"])[0.01]) / 10
    for question, words in {
        "When it was made": today(),
        "What is predicted": "“sick” (one of “no” and “yes”) from the columns “&lt;i&gt;” and",
        "Who is protected": "those that share a value of “patient”",
        "The guarantee": "δ = 1e-05",
        "Earlier runs": "No earlier private run",
        "What an attacker gains": f"find at most {found:g}% of those that were",
        "What is not covered": "Other runs on the same people",
    }.items():
        assert words in answers[question]
    assert page.index("<th>age</th>") < page.index("<th>&lt;i&gt;</th>")

    settings = json.loads(Path("r/config.json").read_text())
    later = runs.public(settings, metrics | {"inherited_epsilon": 2.5}, today()).html()
    assert "which alone had spent ε = 2.5" in later
    audit = pk.audit_membership("r", shadows=0, canaries=0)
    assert audit["within_guarantee"]
    assert "lies within the guarantee" in audit["verdict"]


@pytest.mark.parametrize(("shift", "within"), [(0.3, True), (1.0, False)])
def test_an_audit_is_held_to_the_guarantee(shift, within):
    member = np.arange(8000) % 2 == 0
    scores = np.random.default_rng(0).normal(shift * member)
    results = roc.summary(scores, member) | {"strongest_attack": "a"}
    results["attacks"] = {"a": results}
    metrics = {"epsilon": 1.2, "delta": 1e-5, "attack_curve": curve(1 / 0.3, 1.0, 1).T.tolist()}
    results |= findings.against_guarantee(results, metrics | {"attack_success": norm.cdf(0.15)})
    words, good = findings._verdict(results)
    assert results["within_guarantee"] == good == within
    assert ("lies outside the guarantee" in words) != within


def test_importance_follows_a_linear_models_weights():
    rules = {name: {"range": [0, 1]} for name in "abc"} | {"d": "category", "e": "ignore"}
    weights = np.r_[9, 1, 9, -3, 9, 0, 9, np.zeros(1024)]  # the nines are of missing cells
    found = importance.of_columns(lambda x: x @ weights, Manifest(columns=rules))
    assert found == pytest.approx({"b": 0.75, "a": 0.25, "c": 0, "d (hashed)": 0}, abs=0.03)
