import csv
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from privkernels import PlainConfig, data
from privkernels.data.cells import Cells

pytestmark = pytest.mark.usefixtures("scratch")
CLEAN = "age,city,note,label\n31.5,Oslo,all is well,yes\n,Lima,,no\n-1200.125,,not so,no\n"


def read(content, name="a.csv", **settings):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return data.read(name, PlainConfig(**settings))[0]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|").upper(),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace("-1200.125", "-1.200,125").replace("31.5", "31,50"),
        CLEAN.replace("-1200.125", '"-1,200.125"').replace(",,", ",N/A,"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"Export of label data, 2026\nlabel\n,,,\n{CLEAN},,,\n",
        ",Label,note,city,ID,age\n0,Yes,all is well,oslo,7,31.5\n"
        "1,no,,Lima,8,\n2,No,not so,?,9,-1200.125",
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(content):
    assert read(content).fingerprint() == read(CLEAN).fingerprint()


def test_parquet_reads_like_csv():
    columns = {"Age": [31.5, None, -1200.125], "city": ["Oslo", "Lima", None]}
    columns |= {"note": ["all is well", None, "not so"], "label": ["yes", "no", "no"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), "a.parquet")
    content = Path("a.parquet").read_bytes()
    assert read(content, "a.parquet").fingerprint() == read(CLEAN).fingerprint()
    with pytest.raises(ValueError, match="as Parquet"):
        read(content[:-9], "a.parquet")


@given(
    st.lists(
        st.one_of(st.text("ab 0.-e", max_size=6), st.floats().map(str)), min_size=3, max_size=3
    )
)
def test_no_record_changes_how_another_is_read(cells):
    np.testing.assert_array_equal(read(f"{CLEAN}{','.join(cells)},no\n").x[:3], read(CLEAN).x)


@pytest.mark.parametrize(
    ("cell", "decimal", "value"),
    [
        ("1,234", "point", 1234), ("1,234", "comma", 1.234), ("1.234", "comma", 1234),
        ("0,125", None, 0.125), ("1,234,567", None, 1234567), ("1 234,5", None, 1234.5),
        ("$-3", None, -3), ("(4.5)", None, -4.5), ("12%", None, 0.12), ("1,5E-2", None, 0.015),
        ("73.5-", None, -73.5), ("\uff11\uff0e\uff15", None, 1.5), ("Cafe\u0301", None, "café"),
        ("TRUE", None, 1), ("01.02.2024", None, "01.02.2024"), ("1e999", None, None),
    ],
)  # fmt: skip
def test_cells(cell, decimal, value):
    assert Cells(decimal).value(cell, "here") == value


@pytest.mark.parametrize(
    "content",
    [
        'sentence\tlabel\n"so" good, café\t1\nbad\t0\n'.encode(),
        'sentence\tlabel\n"""so"" good, café"\t1\nbad\t0\n'.encode("utf-16"),
        'id,Text,Label\r\n1,"""so"" good, café",1\r\n\r\n,,\r\n2,bad,0\r\n'.encode("utf-8-sig"),
        'My export\n\n label ;text;\n1,0;"""so"" good, café";\n0,0; bad ;'.encode(),
    ],
)
def test_text_files(content):
    train = read(content)
    assert (list(train.x), train.y.tolist()) == (['"so" good, café', "bad"], [1, 0])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"text,stars\na,1\n", "--label"),
        (b"text,label\na,1\nb,c,0\n", "line 3"),
        (b"text,label\na,\n", "line 2: the label is missing"),
        (b"text,label\ncaf\xe9,1\n", "line 2: not UTF-8"),
        (b"text,label\na,NaN\n", "the label is missing"),
        (b"text,label\na,1\nb,1\nTotal,2\n", "totals"),
        (b'a,label\n"1,234",1\n2,0\n', "line 2: 1,234 .* --decimal"),
        (b"a;label\n1.234;1\n2,5;0\n", "line 2: 1.234 .* --decimal"),
        (b"a,A,label\n1,2,1\n", "two columns named 'a'"),
        (b"id,label\n1,1\n", "no column to learn from"),
        (b"a,label\n", "no examples"),
        (b"", "no column"),
    ],
)
def test_bad_tables(content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)


def test_a_schema():
    schema = {"Age": {"range": [0, 63]}, "city": {"categories": ["Lima", "Oslo"]}, "note": "ignore"}
    Path("s.json").write_text(json.dumps(schema))
    x = read(CLEAN, schema="s.json").x
    assert x[:, :5].tolist() == [[0, 0, 0, 0, 1], [1, 0, 0, 1, 0], [0, -3, 1, 0, 0]]
    assert not x[:, 5:].any()
    for wrong, cause in (
        ({"age": {"range": [1, 1]}}, "rule for age"),
        ({"x": "text"}, "column 'x'"),
    ):
        Path("s.json").write_text(json.dumps(wrong))
        with pytest.raises(ValueError, match=cause):
            read(CLEAN, schema="s.json")


def test_a_private_run_on_a_table_and_its_predictions(cli, refusal):
    chance = np.random.default_rng(0)
    income, city = (
        chance.lognormal(10, 0.5, 1500).round(),
        chance.choice(["Oslo", "Lima", ""], 1500),
    )
    labels = np.where((income > 22_000) & (city != "Lima"), "Approved", "=No")
    rows = [f"{a:.0f},{b},{c}" for a, b, c in zip(income, city, labels, strict=True)]
    Path("a.csv").write_text("\n".join(["income,city,outcome", *rows]))
    line = "train dpsgd --data a.csv --label Outcome --epochs 10 --accountant rdp --noise-seed 0"
    metrics = cli(f"{line} --out r")
    assert metrics["test_accuracy"] > 0.9
    assert cli("eval r")["test_accuracy"] == metrics["test_accuracy"]
    assert not any(b"lima" in p.read_bytes().lower() for p in Path("r").glob("*.json"))

    Path("new.csv").write_text("extra;City;income\nx;oslo;45000\ny;Lima;45000\nz;Oslo;11000\n")
    assert cli("predict r --data new.csv") == {"predictions": "predictions.csv", "examples": 3}
    with Path("predictions.csv").open() as file:
        found = list(csv.DictReader(file))
    assert [row["prediction"] for row in found] == ["Approved", "'=No", "'=No"]
    assert found[0]["confidence"] == found[0]["p(Approved)"]
    assert cli("predict r --data new.csv")["predictions"] == "predictions-2.csv"
    assert "exists" in refusal("predict r --data new.csv --out a.csv")
    Path("new.csv").write_text("income\n1\n")
    assert "no column 'city'" in refusal("predict r --data new.csv")
