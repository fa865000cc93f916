"""From a table to a served model, and what is published on the way."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from oracle import flat
from safetensors.torch import load_file
from sklearn import metrics as reference
from sklearn.linear_model import LogisticRegression

import privkernels as pk
from experiments.visits import visits
from privkernels.data.statistics import EXACT
from privkernels.dp.mechanism.gaussian import Mechanism
from privkernels.dp.mechanism.statistics import NoisedStatistics
from privkernels.tasks import scores
from privkernels.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("scratch")
QUICK = "--noise-multiplier 1 --accountant rdp --epochs 2"
ROWS = [
    f"p{i // 2},{20 + i % 60},{['bar', 'café'][i % 3 > 0]},{['well', 'sick'][i % 4 == 0]}"
    for i in range(900)
]


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("privkernels.report.Page.figure", lambda *_: None)
    monkeypatch.setattr("privkernels.report.runs.curves", lambda *_: None)


def table(*extra, name="a.csv"):
    Path(name).write_text("\n".join(["who,age,place,label", *extra, *ROWS]))


def saved(run, name="config.json"):
    return json.loads(Path(run, name).read_text())


def published(run):
    return "".join(p.read_text() for p in Path(run).iterdir() if p.suffix in (".json", ".html"))


def predictions(path="predictions.csv"):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def served(path, frame):
    session, feed = onnxruntime.InferenceSession(path), {}
    for entry in session.get_inputs():
        column = frame[entry.name]
        text = entry.type == "tensor(string)"
        feed[entry.name] = column.fillna("").to_numpy(object) if text else column.to_numpy(float)
    return session.run(None, feed)


def test_a_hospitals_table(cli):
    known, new = visits(15_000, 6000, 1).drop(columns="stay"), visits(20_000, 9000, 2)
    known.to_csv("a.csv", index=False)
    found = cli("train dpsgd --data a.csv --label readmitted --unit patient --noise-seed 0 --out r")
    assert 2.99 < found["epsilon"] <= 3
    assert 0 < found["preparation_epsilon"] < 1.2
    assert found["train_units"] == pytest.approx(4800, abs=60)
    exact, page = saved("r", "private/scores.json"), Path("r/report.html").read_text()
    assert found["test_log_loss"] != exact["test_log_loss"]
    low, high = found["test_log_loss_interval"]
    assert low < exact["test_log_loss"] < high
    assert all(word in page for word in ("AUC", "average precision", "baseline", "Calibration"))
    assert saved("r")["manifest"]["columns"]["patient"] == "identifier"

    shutil.rmtree("r/private")
    model, truth = pk.load("r"), new.readmitted == "yes"
    p = model.predict_proba(new)[:, model.classes.index("yes")]
    x = pd.get_dummies(pd.concat([known, new])[known.columns[2:-1]], dtype=float)
    x = ((x - x.mean()) / x.std()).fillna(0)
    best = LogisticRegression().fit(x[:15_000], known.readmitted).predict_proba(x[15_000:])[:, 1]
    assert reference.roc_auc_score(truth, p) > reference.roc_auc_score(truth, best) - 0.02
    assert reference.log_loss(truth, p) < 1.15 * reference.log_loss(truth, best)

    new = new[:50].assign(ward=["SURGERY", "Elsewhere", None, "n/a", "general"] * 10)
    new.loc[:3, "admitted"] = ["2024-02-29", "1900-01-01", None, "2023-12-31"]
    new.to_csv("new.csv", index=False)
    cli("predict r --data new.csv")
    written = predictions()
    assert [row["patient"] for row in written] == new.patient.tolist()
    chances, classes = served(cli("export r --format onnx")["model"], new)
    np.testing.assert_allclose(chances[:, 1], [float(row["p(yes)"]) for row in written], atol=2e-6)
    assert classes.tolist() == [row["prediction"] for row in written] == model.predict(new).tolist()


@pytest.mark.parametrize(
    ("flags", "hostile"),
    [
        ("", ['x,"1e300,Hostile Place,Hostile Syndrome']),
        ("", ["who,Hostile,place,label"]),
        ("", ['x,"2,5","Hostile\nplace",SICK']),
        ("--unit who", ["x,9e9,Hostile Place,Hostile Syndrome", "X ,-1,Hostile Place,sick"] * 150),
    ],
)
def test_one_added_unit_shows_in_nothing_published(cli, no_plots, flags, hostile):
    runs = []
    for extra in ([], hostile):
        table(*extra)
        runs.append(cli(f"train dpsgd --data a.csv {QUICK} {flags} --noise-seed 0")["run"])
    assert "hostile" not in published(runs[1]).lower()
    before, after = (saved(run)["manifest"] for run in runs)
    assert abs(after["size"] - before["size"]) <= 1
    np.testing.assert_allclose(*(m["columns"].pop("age")["range"] for m in (before, after)), atol=3)
    for name in before.keys() - {"size", "rows", "class_shares"}:
        assert after[name] == before[name]


def test_a_file_with_no_header_from_its_draft_to_its_predictions(cli, no_plots, monkeypatch):
    Path("a.data").write_text("\n".join(["x,99,Hostile,well", *ROWS]))
    names = "--columns who,age,place,label"
    assert cli(f"describe a.data {names}")["columns"].keys() == {"who", "age", "place"}
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            cli(f"train dpsgd --data a.data {names} --unit who {QUICK} --out r")
    cli("train dpsgd --out r --resume")
    assert "hostile" not in published("r").lower()
    assert cli("eval r --data a.data")["test_examples"] == 901
    Path("new.csv").write_text("bar,30\ncafé,40\n")
    assert cli("predict r --data new.csv --columns place,age")["examples"] == 2


def test_a_key_of_one_json_record_is_no_column(cli, no_plots):
    names = ("who", "age", "place", "label")
    records = [
        {"hostile": 1, "hostile\ud800": 1, "label": "well"},
        *(dict(zip(names, r.split(","), strict=True)) for r in ROWS),
    ]
    Path("a.jsonl").write_text("\n".join([*map(json.dumps, records), "{broken"]))
    cli(f"train dpsgd --data a.jsonl {QUICK} --noise-seed 0 --out r")
    assert "hostile" not in published("r")
    assert {"age", "place"} <= saved("r")["columns"].keys()
    assert "line 902" in Path("r/private/unusable.csv").read_text()


def test_a_key_of_one_json_record_is_no_label(cli, no_plots):
    records = [{"x,y": "1"}, *({"age": i % 60, "x": i % 2, "y": i % 3 // 2} for i in range(900))]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    cli(f"train dpsgd --data a.jsonl --label x,y {QUICK} --noise-seed 0 --out r")
    assert saved("r")["classes"] == ["x", "y"]


def test_a_partition_is_no_split(cli, no_plots):
    for job, rows in (("train driver", 1), ("tester", 1), ("cook", 98)):
        Path(f"d/job={job}").mkdir(parents=True)
        pd.DataFrame({"x": range(rows), "label": np.arange(rows) % 2}).to_parquet(
            f"d/job={job}/0.parquet"
        )
    found = cli("train plain --data d --epochs 1")
    assert found["train_examples"] + found["test_examples"] == 100


def test_rows_without_an_id_count_in_nothing(cli, no_plots):
    manifests = []
    for extra in ([], [f"{who},1e6,Hostile,sick" for who in ("", "nan", "null")]):
        table("P1,3,bar,well", *extra)
        run = cli(f"train dpsgd --data a.csv {QUICK} --unit who --noise-seed 0")["run"]
        manifests.append(saved(run)["manifest"])
    assert manifests[0] == manifests[1]
    assert "1 ids differ from another only by case" in cli.errors


def test_one_item_changes_no_type(no_plots):
    x, y = np.zeros((600, 2)), [0, 1] * 300
    config = pk.DPSGDConfig(noise_multiplier=1, accountant="rdp", epochs=1, noise_seed=0)
    assert saved(pk.train(config, data=(x, [None, *y[1:]]))["run"])["classes"] == [0, 1]
    with pytest.raises(ValueError, match="both numbers and texts"):
        pk.train(config, data=(x, ["?", *y[1:]]))
    images = [(np.zeros((1, 4, 4), np.uint8 if i else np.float32), i % 2) for i in range(9)]
    with pytest.raises(ValueError, match="the first is float32"):
        pk.train(config, data=images)


@pytest.mark.parametrize(
    ("first", "then", "cause"),
    [
        ("a.npz --noise-seed 0", None, "noise_seed"),
        ("digits", None, "without privacy"),
        ("a.npz", "who", "unit is the row"),
    ],
)
def test_a_preparation_is_not_reused_on_other_terms(cli, monkeypatch, first, then, cause):
    rows = np.arange(900)
    np.savez("a.npz", x=np.random.default_rng(0).normal(size=(900, 8, 8)), y=rows % 2, who=rows)
    monkeypatch.setattr(Trainer, "step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli(f"train dpsgd --data {first} {QUICK} --out r")
    config = pk.DPSGDConfig(data="a.npz", out="r", resume=True, unit=then)
    with pytest.raises(ValueError, match=cause):
        pk.train(config)


def test_counts_and_the_split_are_secret_and_a_person_is_one_unit(cli, no_plots, monkeypatch):
    table(*["p0,30,bar,sick"] * 50)
    clipped, add = [], Mechanism.add
    monkeypatch.setattr(
        Mechanism, "add", lambda self, g: (clipped.append(len(g.units)), add(self, g))
    )
    line = "train dpsgd --data a.csv --unit who --epsilon 8 --epochs 1 --batch-size 9999"
    runs = [cli(f"{line} --noise-seed {seed}") for seed in range(3)]
    assert len({(saved(run["run"])["manifest"]["rows"], run["train_units"]) for run in runs}) == 3
    assert len(set(clipped)) > 1
    assert all(320 < units < 400 for units in clipped)
    splits = pk.load(runs[0]["run"])._run.splits()
    assert not set(splits["train"].units) & set(splits["test"].units)
    assert "test_accuracy" in saved(runs[0]["run"], "private/history.json")[0]
    (spoken,) = (line for line in cli.errors.splitlines() if "accuracy" in line)
    exact = saved(runs[-1]["run"], "private/scores.json")["test_accuracy"]
    assert "not for publishing" in spoken
    assert f"test accuracy {exact:.4g}" in spoken
    assert saved(runs[0]["run"], "private/preparation.json")["split"] not in published(
        runs[0]["run"]
    )


def test_a_resumed_run_is_not_prepared_or_scored_again(cli, refusal, no_plots, monkeypatch):
    table()
    step = Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda self, i: step(self, i) if i < 4 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            cli(f"train dpsgd --data a.csv {QUICK} --out r")
    settings = saved("r")
    shutil.copytree("r", "lost")
    first = cli("train dpsgd --out r --resume")
    Path("r/metrics.json").unlink()
    monkeypatch.delattr(NoisedStatistics, "_release")
    assert cli("train dpsgd --out r --resume") == first
    assert saved("r") == settings
    Path("lost/private/preparation.json").unlink()
    assert "who was held out" in refusal("train dpsgd --out lost --resume")
    Path("cut").mkdir()
    assert "no saved settings" in refusal("train dpsgd --out cut --resume")


def test_describe_tells_the_header_or_charges_for_more(cli, refusal, no_plots):
    table("x,1,Hostile Place,Hostile Syndrome")
    draft = cli("describe a.csv --out draft.json")
    assert draft["columns"] == dict.fromkeys(["age", "place", "who"], "auto")
    assert draft["size"] is draft["classes"] is draft["spent"] is None
    Path("b.csv").write_text("a,outcome\n1,2\n")
    assert cli("describe b.csv")["columns"].keys() == {"a", "outcome"}
    Path("b.csv").write_text("#,name,outcome\n1,Ann,2\n")
    assert cli("describe b.csv")["columns"].keys() == {"#", "name", "outcome"}
    Path("b.csv").write_text("# name,outcome\nAnn,2\n")
    assert "may be the header" in refusal("describe b.csv")

    draft["columns"] = {
        "age": {"range": [0, 99]},
        "place": {"categories": ["bar"]},
        "who": "ignore",
    }
    Path("full.json").write_text(json.dumps(draft | {"size": 1000, "classes": ["well", "sick"]}))
    free = cli(f"train dpsgd --data a.csv --schema full.json {QUICK}")
    plan = {name: free[name] for name in ("noise_multiplier", "sample_rate", "steps", "delta")}
    assert (free["preparation_epsilon"], free["train_examples"]) == (0, 800)
    assert free["epsilon"] == pk.get_epsilon(**plan, accountant="rdp")

    learnt = cli("describe a.csv --epsilon 2.5 --unit who --out learnt.json")
    assert "hostile" not in json.dumps(learnt).lower()
    assert learnt["columns"]["place"] == {"categories": ["bar", "café"]}
    paid = cli(f"train dpsgd --data a.csv --schema learnt.json {QUICK}")
    assert paid["preparation_epsilon"] == pytest.approx(2.5, abs=1e-3)
    assert "leaves nothing" in refusal("train dpsgd --data a.csv --schema learnt.json --epsilon 2")
    assert "protects no other" in refusal(
        "train dpsgd --data a.csv --schema learnt.json --unit age"
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--label who", "--label"),
        ("--label age", "--task regress"),
        ("--unit nobody", "--unit"),
        ("--epsilon 0.01", "--schema"),
        ("--noise-multiplier 1e-9", "too small"),
        ("--epochs 1000000000000", "limit"),
        ("--encoding klingon", "--encoding"),
        ("--class-weights dead=3", "class_weights"),
    ],
)
def test_refusals_release_nothing(refusal, flags, cause):
    table(*(f"q{i},{i},bar,well" for i in range(100, 400)))
    assert cause in refusal(f"train dpsgd --data a.csv {flags} --out r")
    assert not Path("r").exists()


def test_a_number_is_predicted_as_one(cli, no_plots):
    frame = visits(3000, 1500, 0).drop(columns="readmitted")
    frame["note"] = (
        np.where(frame.stay > 8, "Slow to Recover, alas", "went home well")
        + " "
        + frame.cost.astype(str)
    )
    found = pk.train(
        pk.DPSGDConfig(label="stay", unit="patient", noise_seed=0, epochs=10, out="r"), data=frame
    )
    exact = saved("r", "private/scores.json")
    assert exact["test_rmse"] < 0.7 * exact["baseline_rmse"]
    assert "slow" in saved("r")["columns"]["note"]["words"]
    predicted = pk.load("r").predict(frame)
    assert reference.r2_score(frame.stay, predicted) == pytest.approx(found["test_r2"], abs=0.15)
    np.testing.assert_allclose(
        served(pk.export_onnx("r", "a.onnx")["model"], frame)[0], predicted, atol=1e-4
    )


@pytest.mark.parametrize("label", ["tags --task multilabel", "old,bar"])
def test_several_labels_a_row(cli, no_plots, label):
    frame = pd.DataFrame([row.split(",")[1:3] for row in ROWS], columns=["age", "place"])
    flags = pd.DataFrame({"bar": frame.place == "bar", "old": frame.age.astype(int) > 50})
    tags = [", ".join(flags.columns[row]) for row in flags.to_numpy()]
    (frame.assign(tags=tags) if "tags" in label else frame.join(flags)).to_csv("a.csv", index=False)
    found = cli(
        f"train dpsgd --data a.csv --label {label} --epochs 20 --epsilon 8 --noise-seed 0 --out r"
    )
    assert found["test_auc"] > 0.9
    cli("predict r --data a.csv")
    right = [
        set(row["prediction"].split(";")) == set(own.split(", "))
        for row, own in zip(predictions(), tags, strict=True)
    ]
    assert np.mean(right) > 0.85


def test_class_weights_raise_the_recall(cli, no_plots):
    visits(3000, 1500, 0).drop(columns="stay").to_csv("a.csv", index=False)
    line = "train plain --data a.csv --label readmitted --epochs 3"
    usual, weighted = cli(line), cli(f"{line} --class-weights balanced")
    assert "'patient' looks like an identifier" in cli.errors
    assert weighted["test_recall"] > usual["test_recall"] + 0.3


def test_predictions_keep_their_rows(cli, refusal, no_plots):
    Path("a.csv").write_text(
        "\n".join(
            ["ID,cost,label", *(f"{i},{i * 9},{'=Yes' if i > 150 else 'no'}" for i in range(300))]
        )
    )
    cli("train plain --data a.csv --epochs 9 --out r")
    rows = ["a;2.500", ";", "", "b;1", "c;1;2;3", *["d;1"] * 9]
    Path("new.csv").write_text("\n".join(["ID;Cost", *rows]))
    assert "--decimal" in refusal("predict r --data new.csv")
    cli("predict r --data new.csv --decimal comma")
    found = [(row["row"], row["prediction"], row["ID"]) for row in predictions()[:3]]
    assert found == [("0", "'=Yes", "a"), ("3", "no", "b"), ("4", "", "")]
    assert "exists" in refusal("predict r --data new.csv --out a.csv")
    Path("new.csv").write_text("ID,price\n1,2\n")
    assert "no column 'cost'" in refusal("predict r --data new.csv")


def test_new_data_that_is_written_otherwise(no_plots, capsys):
    rows = np.arange(200)
    frame = pd.DataFrame(
        {
            "age": 20 + rows % 60,
            "div": np.array(["Gießen", "Bad Tölz", "Bad"])[rows % 3],
            "day": (pd.Timestamp("2023-01-01") + pd.to_timedelta(rows, "D")).strftime("%d/%m/%Y"),
            "label": rows % 3,
        }
    )
    frame.to_csv("a.csv", index=False)
    pk.train(pk.PlainConfig(data="a.csv", epochs=2, out="r"))
    model, new = pk.load("r"), frame[:5]
    assert len(model.predict(new)) == 5
    with pytest.raises(ValueError, match="day or the month first"):
        model.predict(new[:2].assign(day=["01/12/2023", "12/25/2023"]))
    for name, cells in (("age", new.age.astype(str) + " y"), ("day", "week " + new.day)):
        with pytest.raises(ValueError, match=f"nor are most cells of '{name}'"):
            model.predict(new.assign(**{name: cells}))
    model.predict(new.assign(div="Ulm"))
    assert "Ulm is no known category" in capsys.readouterr().err
    new = new.assign(div=[" Gießen", "BAD  TÖLZ ", "bad ", " ", "Bad Tölz Ost"], day=" 2023-03-01")
    answers = served(pk.export_onnx("r")["model"], new)[0]
    np.testing.assert_allclose(answers, model.predict_proba(new), atol=1e-5)


def test_a_noisy_link_is_not_exported(no_plots):
    x = np.random.default_rng(0).integers(255, size=(40, 3, 16, 16), dtype=np.uint8)
    pk.train(pk.InfoScissorsConfig(epochs=1, out="r"), data=(x, np.arange(40) % 2))
    with pytest.raises(ValueError, match="at random"):
        pk.export_onnx("r")


def test_scores_against_scikit_learn():
    draws = np.random.default_rng(0)
    logits = draws.normal(-4, 1.5, 40_000)
    p = 1 / (1 + np.exp(-logits))
    y = (draws.random(len(p)) < p).astype(int)
    expected = {
        "accuracy": reference.accuracy_score(y, p > 0.5),
        "log_loss": reference.log_loss(y, p),
        "positive_class": 1,
        "recall": reference.recall_score(y, p > 0.5),
        "auc": reference.roc_auc_score(y, p),
        "average_precision": reference.average_precision_score(y, p),
    }
    for statistics, tolerance in (
        (EXACT, 1e-12),
        (NoisedStatistics(0.6, 0, pk.NoiseStream(0)), 0.02),
    ):
        found = scores.of_classes(np.stack([1 - p, p], 1), y, (p > 0.5) == y, None, statistics, 1)
        assert found.figures == pytest.approx(expected, abs=tolerance)
        assert found.baselines["log_loss"] == pytest.approx(
            reference.log_loss(y, 0 * p + y.mean()), abs=tolerance
        )


def test_overconfident_answers_are_cooled(cli, no_plots):
    draws = np.random.default_rng(0)
    x = draws.normal(size=(3000, 4))
    np.savez("a.npz", x=x, y=x[:, 0] + draws.normal(size=3000) > 0)
    line = (
        "train dpsgd --data a.npz --noise-multiplier 2 --accountant rdp --epochs 9 --noise-seed 0"
    )
    raw, cooled = (
        saved(cli(f"{line} {flag}")["run"], "private/scores.json")
        for flag in ("--no-calibration", "")
    )
    assert cooled["test_log_loss"] < 0.56 < raw["test_log_loss"]


def test_a_dataset_is_read_on_each_draw(no_plots):
    seen = []

    class Jittered(torch.utils.data.Dataset):
        def __len__(self):
            return 200

        def __getitem__(self, row):
            x = torch.rand(2) + np.random.rand() + row % 2
            seen.append((row, x[0].item()))
            return x, row % 2

    def weights(**options):
        config = pk.DPSGDConfig(
            noise_multiplier=1, accountant="rdp", epochs=3, noise_seed=0, **options
        )
        return flat(
            load_file(f"{pk.train(config, data=Jittered())['run']}/model.safetensors").values()
        )

    torch.testing.assert_close(weights(), weights(micro_batch_size=9), atol=1e-4, rtol=0)
    assert len(set(seen)) > 500


def test_a_table_run_of_format_1_opens_and_resumes(cli, monkeypatch):
    shutil.copytree(Path(__file__).parent / "fixtures/format-1/table", "old")
    monkeypatch.chdir("old")
    metrics = saved("finished", "metrics.json")
    assert cli("eval finished --trust-code")["test_accuracy"] == metrics["test_accuracy"]
    cli("predict finished --data a.csv --out now.csv --trust-code")
    for now, then in zip(predictions("now.csv"), predictions(), strict=True):
        assert float(now["confidence"]) == pytest.approx(float(then["confidence"]), abs=1e-5)
    resumed = cli("train dpsgd --out unfinished --resume --noise-seed 0 --trust-code")
    assert (resumed["epsilon"], resumed["steps"]) == (
        pytest.approx(metrics["epsilon"]),
        metrics["steps"],
    )
    weights = (
        flat(load_file(f"{run}/model.safetensors").values()) for run in ("finished", "unfinished")
    )
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
