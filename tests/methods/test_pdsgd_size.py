"""The bound is for replacing a record, which must leave all that is published but the weights."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import given, st

import privkernels as pk
from privkernels.data.examples import Examples
from privkernels.data.lazy import Lazy

BOUNDED = {"gamma": 1, "threshold_epsilon": 3, "ceiling": 0.5, "threshold": 8, "batch_size": 4}


@given(values=st.lists(st.integers(0, 20), min_size=4, max_size=30), other=st.integers(0, 20))
def test_replacing_a_record_replaces_at_most_one_training_record(values, other):
    def kept(own):
        examples = Examples(np.array(own, float)[:, None], np.zeros(len(own), int))
        return Counter(examples.hold_out_exactly(2, "test")[0].x[:, 0].tolist())

    first, second = kept(values), kept([*values[1:], other])
    assert first.total() == second.total() == len(values) - 2
    assert (first - second).total() <= 1


@pytest.mark.parametrize("apart", [False, True])
def test_no_replacement_changes_the_size_or_the_settings(scratch, apart):
    rows = [f"{i / 7:.3f},{'ab'[i % 2]}" for i in range(59)]
    Path("test.csv").write_text("\n".join(["x,label", *(f"-1{row}" for row in rows[:9])]))
    published = []
    for number, last in enumerate(["9.5,a", "3.1,b", "7.7,a", "1.5,", "1,2,3,a"]):
        Path("a.csv").write_text("\n".join(["x,label", last, *rows]))
        data = {"data": "a.csv", "test_data": "test.csv" if apart else None}
        config = pk.PDSGDConfig(**BOUNDED, **data, epochs=1, record=True, out=f"r{number}")
        metrics = pk.train(config)
        sizes = [metrics[key] for key in ("train_examples", "test_examples", "steps", "epsilon")]
        published.append((sizes, json.loads(Path(config.out, "config.json").read_text())))
    assert all(own == published[0] for own in published)
    assert published[0][0][0] == (60 if apart else 48)
    assert pk.audit_deniability("r4")["verified"]
    assert ("test_accuracy" in metrics) == apart  # an exact score of held-out records has no ε
    assert ("accuracy" in Path("r4/report.html").read_text()) == apart
    assert apart or "test_accuracy" in Path("r4/private/scores.json").read_text()


def test_a_split_by_chance_has_no_epsilon(scratch):
    metrics = pk.train(
        pk.PDSGDConfig(**BOUNDED | {"batch_size": 64}, epochs=1, hold_out="by-chance")
    )
    assert "epsilon" not in metrics
    assert "training size" in metrics["guarantee"]


def test_with_an_epsilon_no_record_decides_how_the_others_are_read(scratch):
    def run(name, lines, **options):
        Path(name).write_text("\n".join(lines))
        return pk.train(pk.PDSGDConfig(**BOUNDED, data=name, epochs=1, **options))["run"]

    records = [json.dumps({"x": i, "label": ["Yes", "no"][i % 2]}) for i in range(60)]
    with pytest.raises(ValueError, match="declare the columns"):
        run("a.jsonl", records)
    Path("s.json").write_text('{"x": "number"}')
    folder = run("a.jsonl", [*records, '{"x": 1, "label": "no", "secret": 1}'], schema="s.json")
    settings = Path(folder, "config.json").read_text()
    assert "secret" not in settings
    assert "Yes" not in settings  # the commonest spelling is a vote
    rows = [f"phone {i},{'ab'[i % 2]}" for i in range(60)]
    rows[5], rows[12] = '"Great phone,a', 'screen of 15",a'
    with pytest.raises(ValueError, match="multiline"):
        run("a.csv", ["text,label", *rows])


def test_blanks_leave_a_data_set_random():
    lazy = Lazy(
        lambda rows, words: (rows + words)[:, None],
        (1,),
        np.dtype(int),
        np.zeros(3, np.uint64),
        True,
    )
    x = Examples(lazy, np.zeros(3, int)).with_blanks(2).x
    assert x.random
    assert x.drawn(np.array([4, 2]), np.array([5, 7])).tolist() == [[0], [9]]
