"""A record never passes for a header."""

import csv
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from reading import prepared

import privkernels as pk
from privkernels.data import corpus
from privkernels.data.manifest import Manifest
from privkernels.data.source import Options
from privkernels.data.tables.headers import is_record

pytestmark = pytest.mark.usefixtures("scratch")
DRAWS = np.random.default_rng(0)
COLUMNS = {
    "age": DRAWS.integers(20, 80, 200).tolist(),
    "pay": DRAWS.normal(50_000, 9000, 200).round(2).tolist(),
    "job": DRAWS.choice(["clerk", "nurse", "pilot"], 200).tolist(),
    "flag": DRAWS.integers(2, size=200).tolist(),
    "rich": DRAWS.choice(["no", "yes"], 200).tolist(),
    "smoker": DRAWS.choice(["smoker", "never"], 200).tolist(),
    "tick": DRAWS.choice(["cough", ""], 200).tolist(),
    "person": [f"{a} {b}" for a, b in DRAWS.choice([*"abcdefghijklmnopq"], (200, 2))],
    "code": [f"P{i:04}" for i in range(200)],
    "day": [f"2024-03-{day:02}" for day in DRAWS.integers(1, 29, 200)],
    "note": [f"seen on the ward, round {i}" for i in range(200)],
}


def below(names):
    return [*zip(*(COLUMNS[name] for name in names.split()), strict=True)]


@pytest.mark.parametrize(
    ("first", "kinds"),
    [
        ("97,7654321,astronaut,no", "age pay job rich"),
        ("refused,7654321,astronaut,no", "age pay job rich"),
        ("2,7654321", "age pay"),
        ("astronaut,no", "job rich"),
        ("Ann Lee,astronaut,rare", "person job rich"),
        ("P9999,astronaut,rare", "code job rich"),
        ("1999-12-31,rare", "day rich"),
        ("she was admitted last night,1", "note flag"),
        ("0,1,no", "flag flag rich"),
        ("0,0.1,0.2,1.5.1", "flag flag flag pay"),
        ("47,label", "age rich"),
        ("no,no", "rich rich"),
    ],
)
def test_first_lines_that_are_records(first, kinds):
    assert is_record([first.split(","), *below(kinds)])


@pytest.mark.parametrize(
    ("first", "kinds"),
    [
        ("age,pay,job,rich", "age pay job rich"),
        ("0,1,2,3", "flag flag age flag"),
        ("job,2019,2020,2023,rich", "job pay pay pay rich"),
        ("job,2019,rich", "job pay rich"),
        ("400,410,420,rich", "pay pay pay rich"),
        ("2024-01-01,2024-01-02,2024-01-03,rich", "pay pay pay rich"),
        ("job,rich", "job rich"),
        ("Full Name,job", "person job"),
        ("age,smoker,rich", "age smoker rich"),
        ("cough,rich", "tick rich"),
        ("message,smoker", "note smoker"),
        ("x1,x2,y", "age pay flag"),
        ("How old are you now?,What did the nurse say?", "age note"),
    ],
)
def test_first_lines_that_are_headers(first, kinds):
    assert not is_record([first.split(","), *below(kinds)])


ROWS = [(97, 7654321, "astronaut", "no"), *below("age pay job rich")]
NAMES = "age,pay,job,label"


def write(name, rows=ROWS):
    Path(name).parent.mkdir(exist_ok=True)
    if name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(name)
    else:
        with Path(name).open("w") as file:
            csv.writer(file, delimiter="\t" if "tsv" in name else ",").writerows(rows)
    return name


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.data", "a.xlsx"])
def test_a_file_with_no_header(name):
    for label in ("label", "no", "yes"):
        with pytest.raises(ValueError, match="--columns a,b,c") as refusal:
            prepared(write(name), label=label)
        assert not any(cell in str(refusal.value) for cell in ("97", "7654321", "astronaut"))
    manifest, train, _ = prepared(name, columns=NAMES)
    expected = prepared(write("named.csv", [NAMES.split(","), *ROWS]))
    assert (manifest.columns, len(train)) == (expected[0].columns, len(ROWS))
    assert train.fingerprint() == expected[1].fingerprint()


def test_parts_and_test_data_with_and_without_a_header():
    write("d/train-0.csv", ROWS[:100]), write("d/train-1.csv", ROWS[100:])
    write("d/test.csv", [row[::-1] for row in (NAMES.split(","), *ROWS[:9])])
    _, train, test = prepared("d", columns=NAMES)
    np.testing.assert_array_equal(test.x[:], train.x[:9])
    assert len(train) == len(ROWS)
    assert len(prepared("d/train-0.csv", columns=NAMES, test_data="d/train-1.csv")[2]) == 101


def test_names_that_do_not_fit():
    write("a.csv"), write("b.csv", [("w", "x", "y", "z"), *ROWS])
    np.savez("a.npz", x=np.eye(4), y=[0, 1, 0, 1])
    for data, columns, cause in (
        ("a.csv", "a,label", "4 columns, but --columns names 2"),
        ("a.csv", "a,A,b,label", "its own name"),
        ("b.csv", NAMES, "header of its own"),
        ("a.npz", NAMES, "not a table"),
    ):
        with pytest.raises(ValueError, match=cause):
            prepared(data, columns=columns)


def test_a_true_header_that_looks_like_a_record():
    write("a.csv", [("smoker", "job"), *below("smoker job")])
    with pytest.raises(ValueError, match="header of just those names is skipped"):
        prepared("a.csv", label="smoker")
    assert len(prepared("a.csv", label="smoker", columns="smoker,job")[1]) == 200


def test_texts_with_no_header():
    write("a.tsv", below("note flag"))
    options, named = Options(training=True, strict=True), Manifest().with_header("text,flag")
    assert len(corpus.frame("a.tsv", "data", named, options)[0].fields) == 200
    with pytest.raises(ValueError, match="--columns"):
        corpus.frame("a.tsv", "data", Manifest(), options)
    framed = corpus.frame(pd.read_csv("a.tsv", sep="\t"), "data", Manifest(), options)[0]
    for column in (None, COLUMNS["note"][0]):
        with pytest.raises(ValueError, match="--columns") as refusal:
            corpus.Corpus.of(framed, Manifest(), replace(options, text_column=column), str)
        assert "ward" not in str(refusal.value)


def test_a_frame_that_pandas_read_from_a_file_with_no_header():
    text = Path(write("a.csv")).read_text()
    frame = pd.read_csv(io.StringIO(text)).rename(columns={"no": "label"})
    frame.to_parquet("a.parquet")
    for given in ({"data": frame}, {}):
        with pytest.raises(ValueError, match="look like a record"):
            pk.train(pk.DPSGDConfig(data="a.parquet"), **given)
    numbered = pd.read_csv(io.StringIO(text), header=None)
    run = pk.train(pk.PlainConfig(columns=NAMES, epochs=1), data=numbered)["run"]
    model, named = pk.load(run), numbered.set_axis(NAMES.split(","), axis=1)
    expected = model.predict_proba(named)
    np.testing.assert_array_equal(model.predict_proba("a.csv"), expected)
    unlabelled = write("b.csv", [row[:-1] for row in ROWS[:1]])
    np.testing.assert_allclose(model.predict_proba(unlabelled), expected[:1], atol=1e-6)
