"""Default private runs on tables, beside scikit-learn without privacy, on people apart from theirs.

REGISTRY is rwm5yr.csv, from R's package COUNT, and ADULT is UCI's adult.data. The defaults were
chosen on neither.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from shared import print_table, spread
from sklearn import metrics
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from visits import WARDS, visits

import privkernels as pk
from privkernels.sklearn import PrivateClassifier

SEEDS = range(100, 105)
ADULT = (
    "age,workclass,fnlwgt,education,education-num,marital-status,occupation,relationship,race,sex,"
    "capital-gain,capital-loss,hours-per-week,native-country,income"
)
Tables = tuple[pd.DataFrame, pd.DataFrame]


def hospital(label: str, seed: int) -> Tables:
    other = "stay" if label == "readmitted" else "readmitted"
    train, test = visits(15_000, 6_000, seed), visits(100_000, 40_000, 1000 + seed)
    return train.drop(columns=other), test.drop(columns=other)


def registry(path: Path, seed: int) -> Tables:
    table = pd.read_csv(path).rename(columns={"id": "patient"})
    table["admitted"] = np.where(table.pop("hospvis") > 0, "yes", "no")
    table = table.drop(columns="rownames", errors="ignore")
    kept = table.patient.isin(train_test_split(table.patient.unique(), random_state=seed)[0])
    return table[kept], table[~kept]


def schema() -> dict[str, Any]:
    """What a hospital would know beforehand."""
    ranges = {
        "age": [0, 120], "glucose": [0, 250], "pressure": [60, 200], "earlier visits": [-3, 5],
        "cost": [0, 25_000],
    }  # fmt: skip
    columns: dict[str, Any] = {name: {"range": ends} for name, ends in ranges.items()}
    columns |= {"ward": {"categories": [*WARDS]}, "smoker": {"categories": ["yes", "no"]}}
    columns["admitted"] = {"dates": ["2019-01-01", "2027-01-01"]}
    return {"manifest": 1, "classes": ["no", "yes"], "size": 6000, "columns": columns}


def scored(truth: pd.Series, answers: np.ndarray) -> dict[str, float]:
    if answers.ndim == 1:
        rmse = metrics.root_mean_squared_error(truth, answers)
        return {"RMSE": rmse, "R²": metrics.r2_score(truth, answers)}
    hits, chances = truth == "yes", answers[:, 1]
    return {
        "AUC": metrics.roc_auc_score(hits, chances),
        "average precision": metrics.average_precision_score(hits, chances),
        "log loss": metrics.log_loss(hits, chances),
    }


def answers(model: Any, x: pd.DataFrame, numeric: bool) -> np.ndarray:
    return model.predict(x) if numeric else model.predict_proba(x)


def private(train: pd.DataFrame, label: str, seed: int, declared: bool = False) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        data, manifest = Path(folder, "table.csv"), Path(folder, "schema.json")
        train.to_csv(data, index=False)
        manifest.write_text(json.dumps(schema()))
        config = pk.DPSGDConfig(
            data=str(data),
            label=label,
            unit="patient",
            schema=str(manifest) if declared else None,
            seed=seed,
            out=f"{folder}/run",
        )
        return pk.load(pk.train(config)["run"])


def baseline(kinds: tuple[Any, Any], train: pd.DataFrame, label: str, seed: int) -> Any:
    columns = make_column_transformer(
        (
            make_pipeline(SimpleImputer(), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        (OneHotEncoder(), [name for name in ("ward", "smoker") if name in train]),
    )
    model = kinds[train[label].dtype.kind == "f"]()
    return make_pipeline(columns, model).fit(train.drop(columns=["patient", label]), train[label])


def compare(name: str, tables: Callable[[int], Tables], label: str, **others: Any) -> None:
    models = {
        "ε = 3 for a patient": private,
        **others,
        "linear, not private": partial(baseline, (LogisticRegression, LinearRegression)),
        "ignoring the columns": partial(baseline, (DummyClassifier, DummyRegressor)),
    }
    rows = []
    for title, fit in models.items():
        runs = []
        for seed in SEEDS:
            train, test = tables(seed)
            truth = test.pop(label)
            found = answers(fit(train, label, seed), test, truth.dtype.kind == "f")
            runs.append(scored(truth, found))
        rows.append([title, *(spread(runs, key, 1, 3) for key in runs[0])])
    print_table([name, *runs[0]], rows)


def adult(path: Path, seed: int) -> dict[str, dict[str, float]]:
    """Every model trains on the same four fifths."""
    table = pd.read_csv(path, names=ADULT.split(","), skipinitialspace=True)
    table["income"] = np.where(table.income == ">50K", "yes", "no")
    train, test = train_test_split(table, test_size=0.2, random_state=seed)
    found = {}
    for epsilon in (1, 3):
        with tempfile.TemporaryDirectory() as folder:
            config = pk.DPSGDConfig(label="income", epsilon=epsilon, seed=seed, out=f"{folder}/run")
            run = pk.train(config, data=train, test_data=test)["run"]
            found[f"ε = {epsilon}"] = pk.load(run).predict_proba(test)
    x = pd.get_dummies(table.drop(columns="income"), dtype=float)
    for name, model in (
        ("boosting", HistGradientBoostingClassifier(random_state=seed)),
        ("linear", make_pipeline(StandardScaler(), LogisticRegression())),
    ):
        model.fit(x.loc[train.index], train.income)
        found[f"{name}, not private"] = model.predict_proba(x.loc[test.index])
    return {name: scored(test.income, chances) for name, chances in found.items()}


def breast_cancer(seed: int) -> dict[str, float]:
    x, new, y, truth = train_test_split(*load_breast_cancer(return_X_y=True), random_state=seed)
    models = {
        "PrivateClassifier": PrivateClassifier(random_state=seed),
        "not private": make_pipeline(StandardScaler(), LogisticRegression()),
    }
    return {name: model.fit(x, y).score(new, truth) for name, model in models.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("registry", type=Path)
    parser.add_argument("adult", type=Path)
    args = parser.parse_args()
    seeds = [adult(args.adult, seed) for seed in SEEDS]
    rows = [
        [name, *(spread([own[name] for own in seeds], key, 1, 3) for key in figures)]
        for name, figures in seeds[0].items()
    ]
    print_table(["Adult", "AUC", "average precision", "log loss"], rows)
    declared = {"the same, with a schema": partial(private, declared=True)}
    compare("readmission", partial(hospital, "readmitted"), "readmitted", **declared)
    compare("length of stay", partial(hospital, "stay"), "stay")
    compare("registry", partial(registry, args.registry), "admitted")
    runs = [*map(breast_cancer, SEEDS)]
    print_table(["breast cancer", "accuracy"], [[name, spread(runs, name)] for name in runs[0]])
