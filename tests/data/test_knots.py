"""Numbers are encoded piecewise, at any scale."""

import numpy as np
import pytest

import privkernels as pk
from privkernels.data import manifest, ranges
from privkernels.data.tables import features
from privkernels.data.tables.table import from_python
from privkernels.dp.mechanism.statistics import NoisedStatistics
from privkernels.sklearn import PrivateClassifier
from privkernels.training.labelled import Labelled
from privkernels.training.setup import Given

ROWS = 20_000
COLUMNS = {
    "days as numbers": lambda d: 20240000 + 100 * d.integers(1, 13, ROWS) + d.integers(1, 29, ROWS),
    "one hour in milliseconds": lambda d: 1.7e12 + d.uniform(0, 3.6e6, ROWS),
    "a heavy tail": lambda d: -d.lognormal(0, 2, ROWS),
    "mostly zeros": lambda d: d.normal(1900, 300, ROWS) * (d.random(ROWS) < 0.05),
    "timestamps or zero": lambda d: (1.7e9 + d.uniform(0, 9e4, ROWS)) * (d.random(ROWS) < 0.8),
    "both signs": lambda d: d.standard_t(2, ROWS),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", COLUMNS)
def test_knots_leave_no_piece_overfull(name, seed):
    values = COLUMNS[name](np.random.default_rng(seed)).astype(float)
    signs = [(np.sign(values) == sign).any() for sign in (-1, 0, 1)]
    statistics = NoisedStatistics(0.1, 0, pk.NoiseStream(seed))
    low, high, knots, zeros = ranges.learn(values, signs, ROWS, None, statistics, 1, pieces=60)
    assert np.bincount(np.searchsorted(knots, own := values[values != 0])).max() < 0.2 * len(own)
    assert name not in [*COLUMNS][:2] or 0.8 < (high - low) / (8 * values.std()) < 1.6
    assert zeros == pytest.approx((values == 0).mean(), abs=0.02)
    manifest.checked({"x": {"range": [low, high], "knots": knots, "zeros": zeros}}, "schema")


def test_ramps_one_value_at_a_time():
    rule, values = {"range": [0, 4], "knots": [-1, 1, 5, 6]}, [-9, 0, 2, 5.5, 1e300, None]
    cells = from_python("t", {"x": values}).cells
    found = features.encode(cells, manifest.checked({"x": rule}, "schema"), np.arange(6))
    risen = [[-1, -0.25, 0], [-0.5, -0.25, 0], [0, 0, 0], [0, 0.75, 0.5], [0, 0.75, 1], [0, 0, 0]]
    expected = np.c_[[0, 0, 0, 0, 0, 1], [-3, -3, 0, 3, 3, 0], features.RAMP * np.array(risen)]
    np.testing.assert_allclose(found.drawn(np.arange(6), None), expected, atol=1e-6)


@pytest.mark.parametrize("knots", [[1], [1, 1], [2, 1], [0, "a"], [0, np.nan], [*range(1001)], 3])
def test_bad_knots_are_refused(knots):
    with pytest.raises(ValueError, match="rising numbers"):
        manifest.checked({"x": {"range": [0, 1], "knots": knots}}, "schema")


@pytest.mark.parametrize("schema", [None, {"0": {"range": [0, 100]}}])
def test_a_band_of_values_is_learnt(schema):
    x = np.random.default_rng(0).uniform(0, 100, (7000, 1))
    band = (x[:, 0] > 30) & (x[:, 0] < 70)
    model = PrivateClassifier(schema=schema, epochs=3, noise_seed=0, random_state=0)
    assert model.fit(x, band).score(x, band) > 0.93


def test_a_category_of_600_people_is_kept_at_epsilon_1():
    draws = np.random.default_rng(0)
    table = {f"c{i}": np.where(np.arange(30_000) < 600, "rare", "usual") for i in range(14)}
    table["label"] = draws.integers(2, size=30_000)
    reader = Labelled(pk.DPSGDConfig(epsilon=1, noise_seed=0), Given(data=table))
    assert all("rare" in rule["categories"] for rule in reader.prepare().manifest.columns.values())
