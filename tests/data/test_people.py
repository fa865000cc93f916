"""What a private run asks of its data before it trains."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import privkernels as pk
from privkernels.data import corpus, overlap, people, reading
from privkernels.data.examples import Examples
from privkernels.data.ids import as_cells
from privkernels.data.manifest import Manifest
from privkernels.data.source import Options
from privkernels.methods import CONFIGS
from privkernels.training import setup
from privkernels.training.captioned import Captioned
from privkernels.training.labelled import Labelled

pytestmark = pytest.mark.usefixtures("scratch")
DRAWS, ROWS = np.random.default_rng(0), np.arange(1500)
X = DRAWS.normal(size=(1500, 6)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)
FRAME = pd.DataFrame({"a": X[:, 0].astype(float).round(4), "b": X[:, 1], "label": Y})
NAMES = np.where(ROWS < 1350, [f"n{row // 3} x" for row in ROWS], "frequent visitor")


def prepared(data, test=None, units=None, schema=None, **settings):
    """The manifest of a private run, once all its data has passed."""
    if schema:
        Path("s.json").write_text(json.dumps(schema))
    given = {"data": data, "test_data": test}
    paths = {name: given.pop(name) for name in [*given] if isinstance(given[name], str)}
    settings |= {"schema": schema and "s.json", "noise_seed": 0, "epsilon": 8, **paths}
    reader = Labelled(pk.DPSGDConfig(**settings), setup.Given(**given, units=units))
    setup._split(reader, found := reader.prepare(), is_new=True)
    return found.manifest


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_name", NAMES),
        ("PatientID", ROWS // 2),
        ("Kunden-Nr.", ROWS % 3),
        ("id", ROWS // 2),
        ("subject", ROWS % 30),
        ("x", [f"{row // 2}@example.org" for row in ROWS]),
        ("x", [f"user_{row % 40}" for row in ROWS]),
        ("x", [f"P{row // 2:05}" for row in ROWS]),
    ],
)
def test_a_repeated_id_needs_a_decision(name, values):
    frame = FRAME.assign(**{name: values})
    frame.to_csv("a.csv", index=False), frame.to_json("a.jsonl", orient="records", lines=True)
    for data in (frame, "a.csv", "a.jsonl"):
        with pytest.raises(ValueError, match=r"looks like a person's id.*--unit.*--schema"):
            prepared(data)
    rules = prepared("a.jsonl", schema={name: "ignore"}).columns
    assert (rules[name.lower()], "range" in rules["a"]) == ("ignore", True)


FULL_NAMES = [f"{a} {b}" for a in ("Alice", "Bob", "Ngozi") for b in ("Marsh", "Keane", "Wu")]
RARE_NAMES = [f"Z{a}ko M{b}ri" for a in "aeiouy" for b in "aeiouy"]


def asks(header, values):
    return bool(people.undecided({header.lower(): as_cells([*values] * 3)}, {}))


@pytest.mark.parametrize(
    ("headers", "values"),
    [
        ("patient_name_x,Name_x,customer_name_1,Name (patient),names,lname,cust_nm", "ab"),
        ("patient_id_x,patient_id.1,user_idx,customer_unique_id,Customer ID Number", range(3)),
        ("user_pseudo_id,id of patient,customer_loyalty_id,household,child_no,id_x", range(100)),
        ("tenant_name,Attending Physician,reviewed_by", "abcdefgh"),
        ("who,col3,lodger_name", FULL_NAMES),
        ("who,col3", RARE_NAMES),
        ("who,col3", [f"P{n:05}" for n in range(40)]),
        ("who,col3", [f"{n:08x}-0000-4000-8000-{n:012x}" for n in range(40)]),
    ],
)
def test_people_under_other_headers(headers, values):
    assert [header for header in headers.split(",") if not asks(header, values)] == []


@pytest.mark.parametrize(
    ("headers", "values"),
    [
        ("has_ssn,has_email_address,ssn_verified,patient_no_show,is_customer", range(2)),
        ("child_num,household,family,patient_id_type", range(9)),
        ("years_customer,age_of_driver,user_num_posts,customer_segment_id", range(60)),
        ("product_name,drug_name,city,customer_city_name,job_type,ward", RARE_NAMES),
        ("last_contact,col3", [f"Jan {day}, 2024" for day in range(1, 30)]),
        ("col3", ["pT1", "pT2", "pT3", "pT4"]),
        ("col3", ["Mr", "Mrs", "Ms", "Miss", "Dr", "Prof"]),
        ("postcode,diagnosis code,flight,product_id", [f"E{n:03}" for n in range(600)]),
        ("col3,type_of_patient,relationship_to_patient,day_name,filename", "abcdefgh"),
    ],
)
def test_things_under_like_headers(headers, values):
    assert [header for header in headers.split(",") if asks(header, values)] == []


def test_names_are_not_published_where_nothing_is_asked():
    names = DRAWS.choice(FULL_NAMES, 1500)
    frame = FRAME.assign(patient_id=ROWS, col3=names, lodger_name=names, has_ssn=ROWS % 2)
    for unit in (None, "patient_id"):
        rules = prepared(frame, unit=unit).columns
        assert rules["col3"] == rules["lodger_name"] == "identifier" != rules["has_ssn"]
    with pytest.raises(ValueError, match="classes are published"):
        prepared(FRAME.assign(label=names))


def test_ids_in_the_index_of_a_data_frame():
    frame = FRAME.assign(patient=ROWS // 2).set_index("patient")
    with pytest.raises(ValueError, match="'patient' looks like"):
        prepared(frame)
    assert prepared(frame, unit="patient").size == pytest.approx(750, abs=30)


def test_a_draft_of_the_manifest_decides_nothing():
    FRAME.assign(id=ROWS // 2).to_csv("a.csv", index=False)
    with pytest.raises(ValueError, match="person's id"):
        prepared("a.csv", schema=pk.describe("a.csv"))
    with pytest.raises(ValueError, match="person's id"):
        pk.describe("a.csv", epsilon=1)


def test_ordinary_categories_need_none():
    frame = FRAME.assign(
        ward_id=ROWS % 7,
        postcode=[f"AB{row % 600}" for row in ROWS],
        diagnosis=[f"E{code}" for code in DRAWS.zipf(1.5, 1500)],
        patient=DRAWS.choice(["in", "out"], 1500),
        email=ROWS % 2,
        customer_id=ROWS,
        surname=DRAWS.choice(["Smith", "Jones"], 1500),
    )
    rules = prepared(frame).columns
    assert rules["patient"] == {"categories": ["in", "out"]}
    assert "e1" in rules["diagnosis"]["categories"]
    assert rules["surname"] == rules["customer_id"] == "identifier"


def test_names_are_never_learnt():
    common = DRAWS.choice(["Ann Lee", "Bo Li"], 1500)
    assert "ann" not in str(prepared(FRAME.assign(who=ROWS // 2, name=common), unit="who").columns)
    assert "visitor" not in str(prepared(FRAME.assign(x=NAMES)).columns)
    with pytest.raises(ValueError, match="classes are published"):
        prepared(FRAME.assign(doctor_name=common), label="doctor_name")


def test_ids_beside_arrays_and_chats():
    np.savez("a.npz", x=X, y=Y, patient_id=ROWS // 2)
    with pytest.raises(ValueError, match="'patient_id' looks like"):
        prepared("a.npz")
    assert prepared("a.npz", schema={"patient_id": "ignore"}).columns == {}

    def chats(rows, manifest, training=True):
        options = Options(training=training, strict=training)
        records = [{"text": "hello", "User ID": row // 2} for row in rows]
        framed = corpus.frame(records, "data", manifest, options)[0]
        return corpus.Corpus.of(framed, manifest, options, str)

    with pytest.raises(ValueError, match="'user id' looks like"):
        chats(range(9), Manifest())
    by_user = Manifest(unit="user id")
    with pytest.raises(ValueError, match="shares 1 values of 'user id'"):
        chats(range(9), by_user).refuse_shared_people(chats(range(9, 20), by_user, False), by_user)


def pictures(folder, numbers):
    for number in numbers:
        (place := Path(folder, "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(place / f"{number}.png")


def test_people_in_the_paths_of_images():
    classes = {"manifest": 1, "classes": ["a", "b"]}
    pictures("loose", range(60))
    for image in Path("loose").glob("*/*"):
        number, label = int(image.stem), image.parent.name
        part, who = "test" if number >= 48 else "train", f"patient_{number % 6}"
        for place in (
            Path("classes", who, image.name),
            Path("folders", part, label, who, image.name),
            Path("files", label, f"{who}_scan_{image.name}"),
        ):
            place.parent.mkdir(parents=True, exist_ok=True), shutil.copy(image, place)
    with pytest.raises(ValueError, match="classes are published"):
        prepared("classes")
    for folder in ("folders", "files"):
        with pytest.raises(ValueError, match="--unit 'path'"):
            prepared(folder, schema=classes)
    with pytest.raises(ValueError, match="shares 6 values of 'path'"):
        prepared("folders", schema=classes, unit="path")
    assert prepared("files", schema=classes | {"columns": {"path": "ignore"}}).unit is None


@pytest.mark.parametrize("kind", [list, pd.DataFrame])
def test_ids_in_nested_and_unnamed_fields(kind):
    def read(field, unit=None):
        records = kind([{"text": "hello", **field(row % 10)} for row in range(30)])
        manifest, options = Manifest(unit=unit), Options(training=True, strict=True)
        framed = corpus.frame(records, "data", manifest, options)[0]
        return corpus.Corpus.of(framed, manifest, options, str)

    with pytest.raises(ValueError, match=r"--unit 'metadata\.user_id'"):
        read(lambda n: {"metadata": {"user_id": n}})
    assert len({*read(lambda n: {"metadata": {"user_id": n}}, "metadata.user_id").units}) == 10
    with pytest.raises(ValueError, match="--unit 'from'"):
        read(lambda n: {"from": f"{n}@example.org"})
    assert read(lambda n: {"metadata": {"topic": f"t{n}"}}).units is None


def test_captions():
    pictures("i", range(30))

    def check(train, test, whose=lambda number: number):
        for name, numbers in (("a.csv", train), ("b.csv", test)):
            lines = [f"i/{'ab'[n % 2]}/{n}.png,seen {k},{whose(n)}" for n in numbers for k in "xy"]
            Path(name).write_text("\n".join(["image,caption,patient_id", *lines]))
        reader = Captioned(CONFIGS["dpcap"](data="a.csv", test_data="b.csv"), setup.Given())
        return setup._split(reader, reader.prepare(), is_new=True)

    assert len(check(range(20), range(20, 30))["test"]) == 10
    with pytest.raises(ValueError, match="keep one record of each"):
        check(range(20), range(20, 30), lambda number: number // 2)
    with pytest.raises(ValueError, match="shares 10 values"):
        check(range(20), range(20, 30), lambda number: number % 20)
    with pytest.raises(ValueError, match="5 of the 15 test records"):
        check(range(20), range(15, 30), lambda _: "")


def test_captions_that_are_drawn_at_random():
    class Drawn(list):
        def __getitem__(self, row):
            image, captions = super().__getitem__(row)
            return image, DRAWS.choice(captions)

    items = [(np.full((8, 8), row, np.uint8), ["one", "two"]) for row in range(9)]
    assert Captioned(CONFIGS["dpcap"](), setup.Given(data=items)).prepare().cost
    with pytest.raises(ValueError, match="not secret"):
        Captioned(CONFIGS["dpcap"](), setup.Given(data=Drawn(items))).prepare()


class Jittered(TensorDataset):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + torch.rand(6), y


def test_test_data_that_was_trained_on():
    FRAME.to_csv("a.csv", index=False), shutil.copy("a.csv", "b.csv")
    pictures("all", range(30)), pictures("some", range(24, 40))
    items = Jittered(torch.tensor(X[:300]), torch.tensor(Y[:300]))
    for data, test in (
        ("a.csv", "b.csv"),
        (FRAME, FRAME.sample(40, random_state=0)),
        (FRAME[:1000], FRAME[950:]),
        ((X, Y), (X[7:8], Y[7:8])),
        (TensorDataset(*items.tensors), (X[290:320], Y[290:320])),
        (items, Subset(items, range(100, 120))),
        ("all", "some"),
    ):
        classes = ["a", "b"] if isinstance(data, str) and data == "all" else [0, 1]
        with pytest.raises(ValueError, match="test records are in the training data"):
            prepared(data, test, schema={"manifest": 1, "classes": classes})
    assert prepared(FRAME[:1000], FRAME[998:]).size


@pytest.mark.parametrize("digits", [2, 3])
def test_test_data_that_was_rounded(digits):
    with pytest.raises(ValueError, match="but for rounding"):
        prepared(FRAME, FRAME[:300].round(digits))
    assert prepared(FRAME[300:], FRAME[:300].round(digits)).size


def test_test_data_of_the_same_people():
    visits = FRAME.assign(who=ROWS // 2)
    with pytest.raises(ValueError, match="shares 1 values of 'who'"):
        prepared(visits[:1001], visits[1001:].astype({"who": float}), unit="who")
    assert prepared(visits[:1000], visits[1000:], unit="who").size
    visits = FRAME.assign(customer_id=ROWS % 1000, id=ROWS % 1000)
    with pytest.raises(ValueError, match="shares 500 values of 'customer_id'"):
        prepared(visits[:1000], visits[1000:])


@pytest.mark.parametrize("values", [4, 300, 3000, 30_000, 10**6])
def test_rows_that_are_equal_by_chance_are_no_overlap(values):
    draws = np.random.default_rng(values)
    for size in (5, 50, 1000, 20_000):
        train, test = ((values * draws.random(n) ** 2).astype(np.uint64) for n in (3000, size))
        overlap.refuse_shared_records(train, test, images=False)
        if values < 3000:  # of the commoner kinds
            overlap.refuse_shared_records(train, test // 4, images=False)
    for copy in (draws.permutation(train), train[200:500]):
        with pytest.raises(ValueError, match="in the training data too"):
            overlap.refuse_shared_records(train, copy, images=False)


def test_a_sample_of_rows_that_mostly_repeat():
    rows = np.random.default_rng(0).zipf(2, 60_000).astype(np.uint64)
    overlap.refuse_shared_records(rows[:40_000], rows[40_000:], images=False)
    with pytest.raises(ValueError, match="in the training data too"):
        overlap.refuse_shared_records(rows, rows[::4], images=False)


@pytest.mark.parametrize(
    "levels", [(2, 2, 3), (70, 2, 2, 4), (5,) * 6, (2,) * 14, (70, 200, 2, 2, 4), (70, 9999, 2, 4)]
)
@pytest.mark.parametrize("one_hot", [False, True])
def test_copies_are_told_from_chance(levels, one_hot):
    draws = np.random.default_rng(0)
    frame = pd.DataFrame((draws.random((3000, len(levels))) ** 1.5 * levels).astype(int))
    few = [place for place, count in enumerate(levels) if one_hot and count < 10]
    x = pd.get_dummies(frame, columns=few).to_numpy(np.float32)
    examples = Examples(x, (np.arange(3000) < 100).astype(int))
    overlap.refuse_copies(examples)
    if np.prod(levels) > 10**5:
        with pytest.raises(ValueError, match="exact copies"):
            overlap.refuse_copies(examples[np.r_[100:3000, draws.integers(100, size=1800)]])


def test_oversampled_records():
    rows = np.r_[ROWS, np.tile(ROWS[:100], 4)]
    for data in (FRAME.assign(c=X[:, 2], d=X[:, 3]).iloc[rows], (X[rows], Y[rows])):
        with pytest.raises(ValueError, match="exact copies"):
            prepared(data)
    assert prepared((X[rows], Y[rows]), units=rows).size < 1600
    assert prepared((X[rows], Y[rows]), schema={"manifest": 1, "copies": True}).size > 1800
    assert prepared((X.round(), Y)).size
    items = TensorDataset(torch.tensor(X), torch.tensor(Y))
    with pytest.raises(ValueError, match="are the same record"):
        prepared(ConcatDataset([items, Subset(items, [3, 3])]))


@pytest.mark.parametrize("odd", ["refused,1,True", "7.5,,True", "7.5,1,", "7.5,1,maybe"])
def test_a_cell_that_changes_a_columns_type_shows_nowhere(odd):
    frame = pd.DataFrame({"weight": FRAME.a.round(1), "beds": ROWS % 9, "label": Y == 1})
    text, manifests = frame.to_csv(index=False), []
    for own in (text, f"{text}{odd}\n"):
        pd.read_csv(io.StringIO(own)).astype({"label": "category"}).to_parquet("a.parquet")
        manifests += [prepared(data) for data in (pd.read_csv(io.StringIO(own)), "a.parquet")]
    for found in manifests:
        assert (found.decimal, found.class_names) == (None, ["false", "true"])
        for name, rule in manifests[0].columns.items():
            np.testing.assert_allclose(found.columns[name]["range"], rule["range"], atol=0.3)


def test_a_type_that_would_show_is_refused():
    days = (pd.Timestamp("2024-01-01") + pd.to_timedelta(ROWS % 300, "D")).strftime("%d/%m/%Y")
    assert prepared(FRAME.assign(day=days)).dates == "day-first"
    for data, cause in (
        (FRAME.assign(day=["soon", *days[1:]]), "date in the same form"),
        (FRAME.assign(label=["odd", *(f"0{y}" for y in Y[1:])]), "turns the others into texts"),
        ((X, np.array(["odd", *Y[1:]])), "turns the others into texts"),
        (pd.DataFrame([{"hostile": 1}, *FRAME.to_dict("records")]), "row 1 has the column"),
        (([np.zeros((4, 4)), np.zeros((4, 4), np.uint8)], [0, 1]), "the first is floats"),
        (([1.5, "odd"], [0, 1]), "is a text"),
    ):
        with pytest.raises(ValueError, match=cause):
            prepared(data)


def test_a_gap_changes_no_other_completion():
    frame = pd.DataFrame({"prompt": ["sum?"] * 20, "completion": [3] * 19 + [None]})
    framed = corpus.frame(frame, "data", Manifest(), Options())[0]
    found = corpus.Corpus.of(framed, Manifest(), Options(), lambda chat: chat.messages[-1])
    assert found.encoded[0]["content"] == "3"


def test_a_categorical_types_levels_are_not_published():
    ward = pd.Categorical(DRAWS.choice(["a", "b"], 1500), ["a", "b", "hostile"])
    found = prepared(FRAME.assign(ward=ward, label=ward))
    assert (found.classes, found.columns["ward"]) == (["a", "b"], {"categories": ["a", "b"]})


@pytest.mark.parametrize(
    ("labels", "classes"), [(Y + 1, [1, 2]), (2 * Y + 2, [2, 4]), (ROWS % 3 + 1, [1, 2, 3])]
)
def test_a_private_run_invents_no_class(labels, classes):
    assert prepared(FRAME.assign(label=labels)).classes == prepared((X, labels)).classes == classes


def test_a_column_that_one_units_value_has_made():
    frame = FRAME.assign(disease=np.where(ROWS == 7, "rare", DRAWS.choice(["flu", "cold"], 1500)))
    pd.get_dummies(frame).to_csv("a.csv", index=False)
    counts = FRAME.assign(who=ROWS // 2, rare=2 * (ROWS // 2 == 3))
    for data, unit in ((pd.get_dummies(frame), None), ("a.csv", None), (counts, "who")):
        with pytest.raises(ValueError, match=r"has the column '\w*rare'"):
            prepared(data, unit=unit)
    assert prepared(pd.get_dummies(frame.drop(7))).size
    assert prepared(FRAME.assign(pixel8=ROWS % 2, pixel9=ROWS == 7)).size


@pytest.mark.parametrize("name", ["Zbigniew Kowal", "Kowal, Zbigniew", "mr. Kowal", "kowal@a.org"])
def test_a_frequent_name_is_no_word(name):
    notes = [f"{name if row < 600 else 'Somebody'} came with a Cough {row}" for row in ROWS]
    words = prepared(FRAME.assign(notes=notes)).columns["notes"]["words"]
    assert words == ["a", "came", "cough", "somebody", "with"]


def test_intervals_are_categories_that_show_no_ends():
    months = pd.period_range("2020-01", periods=12, freq="M")[ROWS % 12]
    rules = prepared(FRAME.assign(band=pd.qcut(FRAME.a, 2), month=months)).columns
    assert rules["band"] == {"categories": ["bin 0", "bin 1"]}
    assert isinstance(rules["month"], dict)


def test_people_whom_the_unit_does_not_protect():
    frame = FRAME.assign(doctor_id=ROWS % 700, patient_id=ROWS // 2, visit_id=ROWS)
    with pytest.raises(ValueError, match=r"'patient_id' looks like.* So does 'doctor_id'"):
        prepared(frame)
    for unit in ("doctor_id", "visit_id"):
        with pytest.raises(ValueError, match="'patient_id' looks like"):
            prepared(frame, unit=unit)
    assert prepared(frame, unit="patient_id").unit == "patient_id"
    assert prepared(frame, unit="doctor_id", schema={"patient_id": "ignore"}).unit == "doctor_id"
    assert prepared(frame.assign(doctor_id=ROWS // 4), unit="doctor_id").unit == "doctor_id"


def test_a_file_for_each_person():
    for folder, stem in (("people", "patient"), ("parts", "part")):
        Path(folder).mkdir()
        for number in range(5):
            FRAME[number::5].assign(text="hi").to_csv(f"{folder}/{stem}_{number}.csv", index=False)
    with pytest.raises(ValueError, match="--unit 'path'"):
        prepared("people")
    assert prepared("people", schema={"path": "ignore"}).size > 1400 < prepared("parts").size
    options, by_path = Options(training=True, strict=True), Manifest(label="label", unit="path")
    for folder in ("people", "parts"):
        assert [*np.bincount(reading.read(folder, by_path, options)[0].units)] == [300] * 5

    def chats(manifest):
        framed = corpus.frame("people", "data", manifest, options)[0]
        return corpus.Corpus.of(framed, manifest, options, str)

    with pytest.raises(ValueError, match="--unit 'path'"):
        chats(Manifest())
    assert [*np.bincount(chats(by_path).units)] == [300] * 5


def test_oversampled_texts_and_narrow_tables():
    labels, rows = (ROWS < 100).astype(int), np.r_[ROWS, np.tile(ROWS[:100], 4)]

    def texts(choices):
        return np.array([" ".join(own) for own in DRAWS.choice(choices, (1500, 8))], object)

    for x in (texts([*"abcdefghijkl"]), X[:, :2]):
        with pytest.raises(ValueError, match="exact copies"):
            overlap.refuse_copies(Examples(x[rows], labels[rows], [0, 1]))
    places = DRAWS.zipf(1.3, 1500) % 1500  # whose coordinates go together
    for x in (texts([*"ab"]), X[places, :2]):
        overlap.refuse_copies(Examples(x, labels, [0, 1]))


@pytest.mark.parametrize("step", ["remainder", "num", "categorical", "pipeline-1", "outer__scale"])
def test_people_under_the_name_of_a_pipelines_step(step):
    assert all(asks(f"{step}__{name}", range(100, 200)) for name in ("patient", "id", "user_id"))
    assert not asks(f"{step}__age", range(100, 200))


def test_a_nested_field_keeps_its_owner():
    assert asks("patient__id", range(100, 200))
    assert not asks("product__id", range(100, 200))


def test_an_oversampled_class_is_found_in_a_narrow_table():
    random = np.random.default_rng(0)
    x, y = random.normal(50, 10, (2100, 3)).round(), np.r_[np.zeros(2000, int), np.ones(100, int)]
    overlap.refuse_copies(Examples(x, y, [0, 1]))
    rows = np.r_[:2000, random.integers(2000, 2100, 2000)]
    with pytest.raises(ValueError, match="exact copies"):
        overlap.refuse_copies(Examples(x[rows], y[rows], [0, 1]))


@pytest.mark.parametrize("seed", range(3))
def test_a_class_whose_people_are_alike_is_not_taken_for_oversampled(seed):
    random = np.random.default_rng(seed)
    alike = random.random(3000) < 0.4
    survey = np.where(alike[:, None], *(random.integers(low, 6, (3000, 6)) for low in (4, 1)))
    balance = np.where(alike, 0, random.gamma(2, 500, 3000))
    churn = np.c_[random.integers(18, 80, 3000), random.integers(2, size=3000), balance]
    for x in (survey, churn):
        overlap.refuse_copies(Examples(x.astype("f"), alike.astype(int), [0, 1]))
