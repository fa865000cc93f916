import csv
import gzip
import io
import itertools
import json
import zipfile
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import prepared

from privkernels import PlainConfig
from privkernels.data import reading
from privkernels.data.legacy import FORMAT_2
from privkernels.data.manifest import Manifest
from privkernels.data.source import Options
from privkernels.data.tables import delimited
from privkernels.data.tables.cells import Cells
from privkernels.training.labelled import Labelled
from privkernels.training.setup import Given

pytestmark = pytest.mark.usefixtures("scratch")
HEADER = ["age", "cost", "city", "seen", "label"]
ROWS = [
    [20 + i, None if i == 3 else 1000.5 + 37 * i, ["Oslo", "Málaga"][i % 3 == 0],
     date(2024, 1, 1) + timedelta(17 * i), ["well", "sick"][i % 4 == 0]]
    for i in range(24)
]  # fmt: skip


def text(rows=ROWS, delimiter=",", cost=str, seen=str):
    lines = [[a, "" if c is None else cost(c), t, seen(s), y] for a, c, t, s, y in rows]
    return "".join(delimiter.join(map(str, line)) + "\n" for line in [HEADER, *lines])


def read(content, name="a.csv", **settings):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return prepared(name, **settings)


def same(found):
    manifest, train, _ = read(text(), "clean.csv")
    assert found[0].columns == manifest.columns
    assert found[1].fingerprint() == train.fingerprint()


def german(cost):
    return f"{cost:,.2f}".translate(str.maketrans(".,", ",."))


CLEAN = text()


def test_the_clean_file():
    manifest, train, _ = read(CLEAN)
    x, ages = train.x[:], np.arange(20, 44)
    assert manifest.columns["city"] == {"categories": ["málaga", "oslo"]}
    assert (manifest.classes, train.y[:5].tolist()) == (["sick", "well"], [0, 1, 1, 1, 0])
    # Each column's flag and values: age, city, cost, seen.
    np.testing.assert_allclose(x[:, 1], 0.75 * (ages - ages.mean()) / ages.std(), atol=0.02)
    np.testing.assert_allclose(x[:, 8], x[:, 1], atol=0.02)
    assert x[:4, 2:6].tolist() == [[0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 0], [0, 1, 0, 1]]


@pytest.mark.parametrize(
    "content",
    [
        text(delimiter="\t"),
        text(delimiter="|").upper(),
        text(delimiter=", "),
        text(delimiter=";", cost=lambda c: f"{german(c)} €", seen=lambda d: f"{d:%d.%m.%Y}"),
        text(cost=lambda c: f'"₹{c:,.2f}"', seen=lambda d: f"{d:%d/%m/%Y}"),
        text(cost=lambda c: f'"USD {c:,}"', seen=lambda d: f"{d.month}/{d.day}/{d:%y}"),
        text(delimiter=", ", seen=lambda d: f'"{d:%A, %B} {d.day}, {d.year}"'),
        text(cost=lambda c: f"{c:e}", seen=lambda d: f"{d:%d-%b-%y} 12:00 AM"),
        CLEAN.replace(",,", ",#REF!,"),
        CLEAN.replace(",,", ",Not recorded,"),
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.encode("utf-16"),
        f"Export of label data, 2026\nlabel\n,,,\n{CLEAN},,,\n",
        "# a comment, with commas\n" * 30 + CLEAN + "# the end\n",
        f"# {CLEAN}",
        "# " + text(delimiter=" ").replace("  ", " nan "),  # NumPy's savetxt
        text(seen=lambda d: f"{d:%d%b%Y}:00:00:00".upper()),  # SAS
        "".join(f"{i}\t" * (i > 0) + x for i, x in enumerate(text(ROWS, "\t").splitlines(True))),
        text(delimiter=" ", seen=lambda d: f'"{d:%b %d, %Y}"').replace("  ", " NA "),
        "".join(  # R's write.table, with its defaults
            f'"{i}" ' * (i > 0) + x.replace("  ", " NA ").replace("Oslo", '"Oslo"')
            for i, x in enumerate(text(delimiter=" ").splitlines(True))
        ),
        text(ROWS[:9]) + "\ufeff" + text(ROWS[9:]),
    ],
    ids=itertools.count(),
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(content):
    same(read(content))


def test_a_row_of_totals_without_a_label_stretches_no_range():
    clean = read(CLEAN)[0].columns
    assert read(f"{CLEAN}756,33000,Total,,\n")[0].columns == clean


def test_every_format_reads_like_csv():
    same(read(gzip.compress(CLEAN.encode()), "a.csv.gz"))
    same(read(CLEAN.encode("cp1252"), encoding="cp1252"))
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    lines = [json.dumps({k: v for k, v in r.items() if v}, default=str) for r in records]
    same(read("\n".join(lines), "a.jsonl"))
    same(read("\n".join(lines), "a.json"))
    same(read(json.dumps(records, default=str, indent=2), "a.json"))
    same(read(CLEAN, "export.2026"))
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("export/visits.csv", CLEAN)
        archive.writestr("README.txt", "hello")
    same(read(None, "a.zip"))
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in [["A title"], [], HEADER, *ROWS]:
        sheet.append(row)
    book.save("a.xlsx")
    same(read(None, "a.xlsx"))
    table = pa.Table.from_pylist(records)
    pq.write_table(table, "a.parquet")
    same(read(None, "a.parquet"))
    Path("parts").mkdir()
    for start in (0, 12):
        pq.write_table(table[start : start + 12], f"parts/train-{start:02}.parquet")
    pq.write_table(table[:5], "parts/test-00.parquet")
    same(found := read(None, "parts"))
    assert len(found[2]) == 5
    pq.write_to_dataset(table, "hive", partition_cols=["city"])
    assert read(None, "hive")[0].columns == found[0].columns


@pytest.mark.parametrize(
    ("cell", "decimal", "value"),
    [
        ("1,234", "point", 1234), ("1,234", "comma", 1.234), ("1.234", "comma", 1234),
        ("0,125", None, 0.125), ("1,234,567", None, 1234567), ("1 234,5", None, 1234.5),
        ("$-3", None, -3), ("(4.5)", None, -4.5), ("12%", None, 0.12), ("1,5E-2", None, 0.015),
        ("73.5-", None, -73.5), ("\uff11\uff0e\uff15", None, 1.5), ("TRUE", None, 1),
        ("$(1,234.50)", None, -1234.5), ("($ 12)", None, -12), (" $ -   ", None, 0),
        ("$1,234", None, 1234), ("₹1,23,456", None, 123456), ("R$ 2,50", None, 2.5),
        ("12,- €", None, 12), ("CHF 1'234.50", None, 1234.5), ("-1.234,5 zł", None, -1234.5),
        ("'12", None, 12), ("+3", None, 3), ("1e-3", None, 0.001), (" 7 ", None, 7),
        ("12 345 678 901", None, 12345678901), ("1 234,567", None, 1234.567), ("kr. 5", None, 5),
        ("5 days 06:00:00", None, 5.25), ("1 day, 12:00:00", None, 1.5), ("36:00:00", None, 1.5),
        ("PT1H30M", None, 1 / 16), ("1h30m", None, 1 / 16), ("90 mins", None, 1 / 16),
        ("2 weeks", None, 14), ("6:00 PM", None, 0.75), ("06:00", None, 0.25),
        ("5 m", None, None), ("P1M", None, None), ("12,34.5", None, None), ("1 cup", None, None),
        ("01.02.2024", None, None), ("1e999", None, None), ("1)", None, None), ("3-4", None, None),
    ],
)  # fmt: skip
def test_numbers(cell, decimal, value):
    found = Cells(pa.array([cell])).values(decimal)[0]
    assert np.isnan(found) if value is None else found == value


@given(st.datetimes(datetime(1931, 1, 1), datetime(2029, 1, 1)))
def test_dates_against_the_standard_library(moment):
    moment = moment.replace(microsecond=0, tzinfo=UTC)
    forms = ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%y", "%d %B %Y", "%b %d, %Y", "%d%b%Y"]
    times = [" %H:%M:%S", "T%H:%M:%S.000Z", " %I:%M:%S %p", ":%H:%M:%S +0000"]
    cells = [moment.strftime(form + time) for form in forms for time in times]
    cells += [moment.astimezone(timezone(timedelta(hours=-5.5))).isoformat(), moment.ctime()]
    found = Cells(pa.array(cells)).dates.read("day-first")
    np.testing.assert_allclose(found, moment.timestamp() / 86_400, rtol=0, atol=1e-6)


def test_dates_in_other_languages():
    cells = [
        "Freitag, 1. März 2024",
        "1er mars 2024",
        "1 de marzo de 2024",
        "2024年3月1日",
        "2024-03",
    ]
    days = (date(2024, 3, 1) - date(1970, 1, 1)).days
    assert Cells(pa.array([*cells, "Mar 2024"])).dates.read(None).tolist() == [days] * 6


def test_a_duration_does_not_depend_on_its_unit():
    for unit in ("s", "ns"):
        spans = pa.array([timedelta(hours=36), timedelta(hours=-6)], pa.duration(unit))
        assert Cells(spans).values(None).tolist() == [1.5, -0.25]


def test_an_older_run_reads_cells_as_it_did():
    cells = pa.array(["5 days", "01JAN2022:08:30:00", "12 345 678 901", "1.234,5"])
    found = FORMAT_2.cells(cells)
    np.testing.assert_array_equal(found.values(None), [np.nan, np.nan, np.nan, 1234.5])
    assert np.isnan(found.dates.read(None)).all()


def test_what_is_no_date():
    cells = Cells(
        pa.array(
            ["2023-02-30", "1.2.10", "13/13/2020", "may", "12 apples 2020", "20240102x", "SET1234"]
        )
    )
    assert np.isnan(cells.dates.read(None)).all()


def framed(content, multiline=None, strict=True):
    table = delimited.read(content.encode(), "a", ["label"], multiline, strict)
    return [*zip(*(column.to_pylist() for column in table.columns.values()), strict=True)]


@given(st.lists(st.lists(st.text('ab,"\n', max_size=5), min_size=2, max_size=2), max_size=8))
def test_records_against_the_csv_module(cells):
    rows = [(a, b, "1") for a, b in cells]
    csv.writer(file := io.StringIO(), lineterminator="\n").writerows([("a", "b", "label"), *rows])
    assert framed(file.getvalue(), multiline=True) == rows


@given(st.text('1a,"\\ ;#\ufeff\0', max_size=12), st.integers(1, 5))
def test_no_record_changes_how_another_is_read(line, place):
    lines = ["a,b,label", '1,"x, y",0', '2,5ft 11",1', '3,"""so"" good",0', "4,,1"]
    expected = framed("\n".join(lines) + "\n")
    lines.insert(place, line)
    try:
        found = framed("\n".join(lines) + "\n")
    except ValueError as refusal:
        assert "--multiline" in str(refusal)  # noqa: PT017
    else:
        assert found == expected or found[: place - 1] + found[place:] == expected


def test_two_stray_quotes_or_one_long_cell():
    lines = [f"{i},visit,{i % 2}\n" for i in range(30)]
    lines[2], lines[25] = '2,"see above,0\n', '25,5ft 11",1\n'
    content = "".join(["a,b,label\n", *lines])
    with pytest.raises(ValueError, match=r"lines 4 to 27.*--multiline"):
        framed(content, strict=False)
    assert (len(framed(content, multiline=False)), len(framed(content, multiline=True))) == (30, 7)


@pytest.mark.parametrize("between", ["{0},visit,{1}\n", "\n\n{0},visit,{1}\n"])
def test_stray_quotes_among_true_long_cells(between):
    long = "".join(f'{i},"seen, today\nwell, fed, rested\nleft",1\n' for i in range(4))
    assert len(framed(f"a,b,label\n{long}")) == 4
    lines = ['7,"see above,0\n', *(between.format(i, i % 2) for i in range(3)), '9,5ft 11",1\n']
    with pytest.raises(ValueError, match="--multiline"):
        framed("".join(["a,b,label\n", long, *lines]))


@pytest.mark.parametrize(
    "content",
    ["# a,b,label\n1,Ann,label\n", "# a,b,label\n#1,Ann,label\n2,Bo,1\n", "a,b,c\n1,Ann,label\n"],
)
def test_a_record_never_becomes_the_header(content):
    with pytest.raises(ValueError, match="line 1 or line 2 may be the header"):
        framed(content)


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
    train = read(content)[1]
    assert (list(train.x), train.y.tolist()) == (['"so" good, café', "bad"], [1, 0])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ("007 010", ["007", "010"]),
        ("1.0 2 2,0", [1, 2]),
        ("Yes no YES NA", ["no", "yes"]),
        ("0 1 1 NA", [0, 1]),
        ("EU NA APAC", ["apac", "eu", "na"]),
        ("+ - none", ["+", "-", "none"]),
    ],
)
def test_labels(labels, classes):
    rows = [f"{i};{label}" for i, label in enumerate(labels.split() * 5)]
    assert read("\n".join(["x;label", *rows]))[0].classes == classes


def numbered(*lines, count=60):
    return "\n".join(["who,x,label", *(f"p{i % 7},{i},{i % 2}" for i in range(count)), *lines])


def test_a_bad_record_is_left_out_and_listed():
    train = read(numbered("p1,2", "p1,2,", "p1,3,4,5"))[1]
    assert len(train) == 60
    assert sorted(problem.place[-7:] for problem in train.problems) == [
        "line 62",
        "line 63",
        "line 64",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"text,stars\na,1\n", "--label"),
        (b"Visits, 2026\na,b,stars\n1,2,3\n", "it has a, b, stars"),
        (b"text,label\na,1\nb,c,0\nd,0\n", "line 3"),
        (b"text,label\na,\nb,\nc,1\nd,0\n", "line 2: the label is missing"),
        (b"text,label\ncaf\xe9,1\n", "line 2: not UTF-8.*--encoding"),
        (b"PK\3\4\0\0", "Excel workbook"),
        (b"\0\0SAS", "give a table as text"),
        (b"id,price,label\n1,2,5,yes\n2,3,5,no\n", "row names.*decimal comma"),
        (b"a,x,label\n" + b"N,4,1\nN,5,0\nN,6,1\nN Total,15,1\n" * 3, "line 5 is a row of totals"),
        (numbered("Grand Total,5,1"), "line 62 is a row of totals"),
        (numbered(",1770,1"), "line 62 is a row of totals"),
        (b'a,label\n"1,234",1\n2,0\n', "line 2: 1,234 .* --decimal"),
        (b"a;label\n1.234;1\n2,5;0\n", "line 2: 1.234 .* --decimal"),
        (b"a;label\n1.234;1\n950;0\n", "line 2: 1.234 .* --decimal"),
        (b"a,label\n01/02/2024,1\n03/04/2024,0\n", "line 2: 01/02/2024 .* --dates"),
        (b"a,A,label\n1,2,1\n", "two columns named 'a'"),
        (b"id,label\n1,1\n", "no column to learn from"),
        (b"a,label\n", "no examples"),
        (b"", "no column"),
        ("a,label\n" + "".join(f"{i},{i * i}\n" for i in range(99)), "--task regress"),
    ],
    ids=itertools.count(),
)
def test_bad_tables(content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)


def test_input_past_a_limit_is_refused():
    with pytest.raises(ValueError, match="16 MB for a line"):
        read(gzip.compress(bytes(2**25), 1), "a.csv.gz")
    with pytest.raises(ValueError, match="limit of 200 times its size"):
        read(gzip.compress((b"0," * 2**10 + b"\n") * 2**10) * 40, "a.csv.gz")
    for name in ("a.jsonl", "a.json"):
        with pytest.raises(ValueError, match="nested"):
            read("[" * 100_000, name)
    with pytest.raises(ValueError, match="limit of 20000"):
        read(",".join(["label", *map(str, range(20_001))]))
    Path("s.json").write_text("[" * 100_000)
    with pytest.raises(ValueError, match="nested"):
        read(CLEAN, schema="s.json")


def test_a_schema():
    schema = {"Age": {"range": [20, 22]}, "city": {"categories": ["Lima", "Oslo"]}}
    schema |= {
        "cost": "ignore",
        "seen": "ignore",
        "label": {"categories": ["Well", "Sick", "Dead"]},
    }
    Path("s.json").write_text(json.dumps(schema))
    manifest, train, _ = read(CLEAN, schema="s.json")
    assert train.x[:4].tolist() == [
        [0, -3, 0, 0, 0],
        [0, 0, 0, 0, 1],
        [0, 3, 0, 0, 1],
        [0, 3, 0, 0, 0],
    ]
    assert (manifest.class_names, train.y[:2].tolist()) == (["Well", "Sick", "Dead"], [1, 0])
    for wrong, cause in (
        ({"age": {"range": [1, 1]}}, "rule for age"),
        ({"x": "text"}, "column 'x'"),
        ({"manifest": 1, "size": -1}, "size"),
        ({"manifest": 1, "sise": 9}, "sise"),
    ):
        Path("s.json").write_text(json.dumps(wrong))
        with pytest.raises(ValueError, match=cause):
            read(CLEAN, schema="s.json")


@pytest.mark.parametrize(("wanted", "true_long_cells"), [("label", 0), ("label", 9), ("text", 0)])
def test_stray_quotes_on_neighbouring_lines(wanted, true_long_cells):
    lines = ["text\tlabel", *(f"visit {i}\t{i % 2}" for i in range(9))]
    lines += ['"two\nlines"\t1'] * true_long_cells
    assert len(framed("\n".join([*lines, ""]))) == 9 + true_long_cells
    lines += ['"so it began\t1', 'and ended"\t0'] * 3
    with pytest.raises(ValueError, match="--multiline"):
        delimited.read("\n".join([*lines, ""]).encode(), "a", [wanted], None, True)


def test_equal_rows_fall_on_both_sides_and_move_no_others():
    rows = [f"{i % 2},{i % 3 // 2}" for i in range(1200)]

    def held(rows, **older):
        Path("a.csv").write_text("\n".join(["x,label", *rows]))
        manifest = read(None)[0].but(**older)
        reader = Labelled(PlainConfig(data="a.csv"), Given(), manifest)
        test = reader.parse(manifest)[0].hold_out(0.2, "test 0")[1]
        return np.bincount(2 * (test.x[:][:, 1] > 0) + test.y, minlength=4)

    np.testing.assert_allclose(held(rows), [80, 40, 80, 40], atol=25)
    assert np.abs(held(["0,0", *rows]) - held(rows)).sum() <= 1
    assert set(held(rows, revision=0)) <= {0, 200, 400}


def test_an_older_run_keeps_its_units():
    manifest = read(numbered("NA,1,1", ".,1,0"), unit="who")[0]
    stored = {k: v for k, v in manifest.content().items() if k != "revision"}
    for own, rows in ((manifest, 60), (Manifest.of(stored), 62)):
        assert len(Labelled(PlainConfig(data="a.csv"), Given(), own).parse(own)[0]) == rows


def test_unfinished_parts_are_left_out():
    for path in ("t/a.csv", "t/_temporary/0/a.csv"):
        Path(path).parent.mkdir(parents=True)
        Path(path).write_text(CLEAN)
    same(read(None, "t"))


def test_a_workbook_with_several_tables(capsys):
    book = openpyxl.Workbook()
    book.active.title, book.active.sheet_state = "Old", "hidden"
    for title, rows in (
        ("Old", [HEADER, *ROWS[:8]]),
        ("Summary", [["label", "count"], ["well", 18], ["sick", 6]]),
        ("North", [HEADER, *ROWS]),
    ):
        sheet = book[title] if title in book else book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")
    assert len(read(None, "a.xlsx")[1]) == 24
    assert "read the sheet North, and not Old, Summary" in capsys.readouterr().err
    book.copy_worksheet(sheet).title = "South"
    book.save("a.xlsx")
    with pytest.raises(ValueError, match="North, South: choose one with --sheet"):
        read(None, "a.xlsx")
    assert len(read(None, "a.xlsx", sheet="old")[1]) == 8
    with pytest.raises(ValueError, match="no sheet 'East'"):
        read(None, "a.xlsx", sheet="East")


@pytest.mark.parametrize(
    ("cell", "value", "cause"),
    [
        ("XFD5000", "far away", "limit of 512 MB of memory"),
        ("B5", "=A5*2", "line 5: the formula in 'cost' has no value"),
    ],
)
def test_a_workbook_that_cannot_be_read_as_it_is(cell, value, cause):
    book = openpyxl.Workbook()
    for row in [HEADER, *ROWS]:
        book.active.append(row)
    book.active[cell] = value
    book.save("a.xlsx")
    with pytest.raises(ValueError, match=cause):
        read(None, "a.xlsx")


def test_a_subtotal_colectomy_is_a_record():
    rows = [f"{['Subtotal colectomy', 'Total', 'None'][i % 3]},{20 + i},{i % 2}" for i in range(32)]
    assert len(read("\n".join(["surgery,age,label", *rows]))[1]) == 32


def test_objects_and_vectors_become_columns():
    records = [
        {"vitals": {"Pulse": 60 + i, "arm": {"side": "lr"[i % 2]}}, "v": [i, i / 8], "label": i % 2}
        for i in range(20)
    ]
    lines = [f"{60 + i},{'lr'[i % 2]},{i},{i / 8:e},{i % 2}" for i in range(20)]
    manifest, train, _ = read("\n".join(["vitals.pulse,vitals.arm.side,v.0,v.1,label", *lines]))
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    reader = Labelled(PlainConfig(), Given(data=pd.DataFrame(records)))
    framed = (own := reader.prepare().manifest), *reader.parse(own)
    written = read(pd.json_normalize(records).to_csv(index=False, float_format="%e"))
    for found in (read(json.dumps(records), "a.json"), read(None, "a.parquet"), framed, written):
        assert found[0].columns == manifest.columns
        np.testing.assert_allclose(found[1].x[:], train.x[:], atol=1e-6)
    records[3]["v"] = [1, 2, 3]
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    with pytest.raises(ValueError, match="vectors of 'v' have from 2 to 3"):
        read(None, "a.parquet")
    with pytest.raises(ValueError, match="not every cell of 'v' is a vector of the same length"):
        read(pd.json_normalize(records).to_csv(index=False))
    Path("s.json").write_text('{"v": "ignore", "vitals.arm": "ignore"}')
    assert [*read(None, "a.parquet", schema="s.json")[0].columns] == [
        "v",
        "vitals.arm",
        "vitals.pulse",
    ]


def test_every_column_that_is_lost_is_named(capsys):
    rows = [f"{i},{i % 9},,code{i},{i % 2}" for i in range(40)]
    read("\n".join([",x,gap,code,label", *rows]))
    said = capsys.readouterr().err
    assert all(
        own in said for own in ("column 1 has no name", "'gap' is empty", "'code' is hashed")
    )
    assert "'x'" not in said


def test_pandas_intervals_are_categories_without_their_ends():
    frame = pd.DataFrame({"age": pd.cut(np.arange(20), [-1, 9, 19]), "label": [0, 1] * 10})
    manifest = Labelled(PlainConfig(), Given(data=frame)).prepare().manifest
    assert manifest.columns == {"age": {"categories": ["bin 0", "bin 1"]}}


def test_an_unreadable_amount_is_not_taken_for_an_unknown_class():
    lines = "".join(f"{i % 7},{i + 0.5}\n" for i in range(30))
    manifest, *_ = read(f"age,label\n{lines}3,no classes taken\n", task="regress")
    source, _ = reading.read("a.csv", manifest, Options())
    examples = source.examples(manifest, lenient=False)  # as `eval` reads it
    assert len(examples) == 30
    assert "is not a number" in examples.problems[0].cause
