import contextlib
import pickle
import re
from unittest import SkipTest

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from joblib import parallel_config
from scipy import sparse
from scipy.special import expit
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import BaggingRegressor
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
    TargetEncoder,
)
from sklearn.utils.estimator_checks import estimator_checks_generator

import privkernels as pk
from privkernels.sklearn import PrivateClassifier, PrivateRegressor

pytestmark = pytest.mark.filterwarnings("ignore:.*rows added nothing", "ignore:.*too few")


@pytest.mark.parametrize("kind", [PrivateClassifier, PrivateRegressor])
def test_scikit_learns_own_checks(kind):
    checks = [*estimator_checks_generator(kind(epochs=2, noise_seed=0))]
    for estimator, check in checks:
        name = check.func.__name__
        # These two want every class of a few dozen rows, which are too few to name them privately.
        if name.endswith(("sparse_array", "sparse_matrix")) and is_classifier(estimator):
            estimator = clone(estimator).set_params(classes=range(4))
        if name != "check_classifiers_classes":
            with contextlib.suppress(SkipTest):
                check(estimator)
    assert len(checks) > 40


@pytest.mark.parametrize("form", ["times", "texts", "seconds"])
def test_one_hours_timestamps_are_not_lost(form):
    seconds = np.random.default_rng(0).integers(0, 3600, 3000)
    times = pd.Timestamp("2024-03-05") + pd.to_timedelta(seconds, "s")
    column = {"times": times, "texts": times.astype(str), "seconds": 1_709_596_800 + seconds}[form]
    x, late = pd.DataFrame({"when": column}), seconds > 1800
    model = PrivateClassifier(epochs=5, noise_seed=0, random_state=0).fit(x, late)
    assert model.score(x, late) > 0.95


def test_breast_cancer_unscaled_and_in_a_pipeline():
    x, new, y, truth = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
    model = make_pipeline(
        FunctionTransformer(lambda x: 1000 * x), PrivateClassifier(noise_seed=0)
    ).fit(x, y)
    assert model.score(new, truth) >= 0.92
    assert 0 < model[-1].preparation_epsilon_ < model[-1].epsilon_ <= 3


def test_a_data_frame_with_groups_and_a_rare_class():
    draws = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"ward": draws.choice(["a", "b", None], 1500), "age": draws.normal(60, 9, 1500)}
    )
    stay = frame.age * 50 + 900 * (frame.ward == "a")
    labels = np.where(stay > 3300, "long", "short").astype(object)
    labels[:200], groups = "Rare Syndrome", np.r_[np.zeros(200), np.arange(1300)]
    with pytest.warns(UserWarning, match="200 rows added nothing"):
        classifier = PrivateClassifier(noise_seed=0).fit(frame, labels, groups)
    assert classifier.classes_.tolist() == ["long", "short"]
    assert b"Rare" not in pickle.dumps(classifier)
    assert classifier.score(frame[200:], labels[200:]) > 0.9
    assert PrivateRegressor(noise_seed=0).fit(frame, stay).score(frame, stay) > 0.9


@pytest.mark.parametrize(("unit", "groups"), [(None, [0, 0, 1, 1]), ("patient", None)])
def test_a_learnt_schema_protects_its_own_unit_only(unit, groups):
    schema = {"manifest": 1, "unit": unit, "spent": {"mu": 0.1, "delta": 0, "unit": unit}}
    with pytest.raises(ValueError, match="the schema protects each"):
        PrivateClassifier(schema=schema).fit(np.eye(4), [0, 1, 0, 1], groups)


WHO = np.r_[np.arange(480) // 2, [999] * 120]
FRAME = pd.DataFrame(
    {"a": np.linspace(-1, 1, 600), "street": np.where(WHO == 999, "hers alone", "high street")}
)
LABELS = np.arange(600) % 2
QUICK = {"epsilon": 8, "epochs": 1, "noise_seed": 0}


@pytest.mark.parametrize("kind", [PrivateClassifier, PrivateRegressor])
@pytest.mark.parametrize("piped", [False, True])
def test_groups_that_would_be_dropped_are_refused(kind, piped):
    def model():
        return make_pipeline(kind(**QUICK)) if piped else kind(**QUICK)

    with pytest.raises(ValueError, match="splitter alone"):
        GridSearchCV(model(), {}, cv=GroupKFold(2)).fit(FRAME, LABELS, groups=WHO)
    with pytest.raises(ValueError, match="splitter alone"):
        cross_val_score(used := model(), FRAME, LABELS, groups=WHO, cv=GroupKFold(2))
    used.fit(FRAME, LABELS)
    with pytest.raises(ValueError, match="splitter alone"), parallel_config("threading"):
        cross_val_score(used, FRAME, LABELS, groups=WHO, cv=GroupKFold(8), n_jobs=2)


@pytest.mark.parametrize(("unit", "routing"), [("who", False), ("who", True), (None, True)])
def test_a_search_protects_people(unit, routing):
    frame = FRAME.assign(who=WHO) if unit else FRAME
    model = make_pipeline(PrivateClassifier(unit=unit, classes=[0, 1], **QUICK))
    with config_context(enable_metadata_routing=routing):
        search = GridSearchCV(model, {}, cv=GroupKFold(2)).fit(frame, LABELS, groups=WHO)
    best = search.best_estimator_[-1]
    assert b"hers alone" not in pickle.dumps(best)
    assert best._learnt.size == pytest.approx(241, abs=30)
    np.testing.assert_array_equal(best.predict_proba(FRAME), best.predict_proba(frame))


def test_the_unit_of_an_array_and_units_that_do_not_fit():
    x = np.c_[FRAME.a, np.where(WHO == 999, np.nan, WHO)]
    with pytest.warns(UserWarning, match="120 rows added nothing"):
        model = PrivateRegressor(unit=-1, **QUICK).fit(x, FRAME.a)
    assert model._learnt.columns["1"] == "identifier"
    assert FRAME.a[7:8].to_numpy(np.float32).tobytes() not in pickle.dumps(model)
    for settings, frame, groups, cause in (
        ({"unit": "who"}, FRAME, None, "no column 'who'"),
        ({"unit": "who"}, FRAME.assign(who=WHO), WHO // 2, "groups differ"),
        ({}, FRAME.assign(patient_id=WHO), None, "looks like a person's id"),
    ):
        with pytest.raises(ValueError, match=cause):
            PrivateRegressor(**settings).fit(frame, FRAME.a, groups)


def test_ids_that_a_pipeline_strips_of_their_name():
    frame = pd.DataFrame({"a": np.arange(600) % 7, "patient_id": np.arange(600) // 2})

    def fit(**options):
        own = PrivateClassifier(epochs=1, classes=[0, 1], **options)
        steps = make_pipeline(FunctionTransformer(np.asarray), own)
        return steps.fit(frame, frame.a % 2)[-1]

    with pytest.raises(ValueError, match="'patient_id' looks like"):
        fit()
    assert fit(schema={"patient_id": "ignore"}).epsilon_ <= 3


def test_a_sparse_matrix_gives_the_model_of_its_array():
    x = sparse.random_array((600, 5), density=0.4, rng=0).toarray()
    kinds = np.asarray, sparse.csr_matrix, sparse.coo_array
    found = [
        PrivateClassifier(**QUICK, random_state=0).fit(kind(x), x[:, 0] > 0).predict_proba(kind(x))
        for kind in kinds
    ]
    np.testing.assert_array_equal(found[1:], [found[0]] * 2)
    with pytest.raises(ValueError, match="the limit is"):
        PrivateClassifier().fit(sparse.csc_array((10**6, 2000)), np.arange(10**6) % 2)


def test_an_estimator_is_calibrated_and_is_served_and_reported_as_a_run(scratch):
    draws = np.random.default_rng(0)
    frame = pd.DataFrame({"Dose": draws.normal(size=3000), "<b>": draws.normal(size=3000)})
    chances = expit(1.5 * frame.Dose)
    labels = np.where(draws.random(3000) < chances, "yes", "no")
    # So low a bound drives the probabilities to 0 and 1.
    model = PrivateClassifier(epochs=10, max_grad_norm=0.01).fit(frame, labels)
    model = pickle.loads(pickle.dumps(model))
    found = model.predict_proba(frame)
    assert model.temperature_ > 1
    assert log_loss(labels, found) < log_loss(labels, chances) + 0.04
    assert f"ε = {np.ceil(model.epsilon_ * 1000) / 1000:g}" in model.statement()

    run = model.save("run")
    np.testing.assert_allclose(pk.load(run).predict_proba(frame), found, atol=1e-6)
    assert pk.compare([run])["total_epsilon"] == model.epsilon_ <= 3
    page = model.report().read_text()
    assert page == (run / "report.html").read_text()
    assert page.index("<th>dose</th>") < page.index("<th>&lt;b&gt;</th>")
    session = onnxruntime.InferenceSession(model.export_onnx()["model"])
    feed = {name.lower(): column.to_numpy() for name, column in frame.items()}
    np.testing.assert_allclose(session.run(None, feed)[0], found, atol=1e-5)


@pytest.mark.parametrize("prefixed", [False, True])
def test_ids_that_a_pipeline_has_scaled_still_need_a_decision(prefixed):
    x = pd.DataFrame({"a": np.linspace(0, 1, 300), "patient": 1000 + np.arange(300) // 10})
    scaler = make_column_transformer((StandardScaler(), [*x])) if prefixed else StandardScaler()
    pipeline = make_pipeline(scaler.set_output(transform="pandas"), PrivateClassifier(epochs=1))
    with pytest.raises(ValueError, match="looks like a person's id"):
        pipeline.fit(x, np.arange(300) % 2)


def visits_pipeline(
    encoder, prefixed=False, name="patient", around=lambda own: own, later="USER_", **options
):
    x = pd.DataFrame({"a": np.linspace(0, 1, 2000), name: np.arange(2000) % 200})
    x[name] = np.where(x.a < 0.5, "user_", later) + x[name].astype(str)
    columns = make_column_transformer(
        (encoder, [name]), remainder="passthrough", verbose_feature_names_out=prefixed
    )
    steps = columns.set_output(transform="pandas"), around(PrivateRegressor(8, epochs=1, **options))
    model = make_pipeline(*steps).fit(x, np.random.default_rng(0).random(2000))
    assert model.predict(x).shape == (2000,)
    return model[-1]


@pytest.mark.parametrize("prefixed", [False, True])
@pytest.mark.parametrize("encoder", ["drop", "passthrough", OrdinalEncoder(), TargetEncoder()])
def test_the_unit_is_the_person_whatever_a_pipeline_makes_of_the_id(encoder, prefixed):
    with pytest.raises(ValueError, match=r"--unit '(\w+__)?patient'") as refusal:
        visits_pipeline(encoder, prefixed)
    for unit in {"patient", re.search("--unit '(.*?)'", str(refusal.value))[1]}:
        model = visits_pipeline(encoder, prefixed, unit=unit)
        assert model._learnt.size == pytest.approx(200, abs=40)


def test_a_pipeline_may_merge_ids_but_not_publish_them():
    merge = FunctionTransformer(lambda ids: ids.map(lambda own: own[-2:].replace("_", "0")))
    assert visits_pipeline(merge, unit="patient")._learnt.size == pytest.approx(100, abs=40)
    with pytest.raises(ValueError, match="a column for each patient"):
        visits_pipeline(OneHotEncoder(sparse_output=False), later="user_", unit="patient")
    with pytest.raises(ValueError, match="'who' looks like"):
        visits_pipeline("drop", name="who")


def in_search(estimator):
    return GridSearchCV(estimator, {}, cv=2, error_score="raise")


@pytest.mark.parametrize("around", [BaggingRegressor, in_search])
def test_ids_are_not_matched_to_rows_that_another_estimator_picked(around):
    with pytest.raises(ValueError, match="'patient' looks like"):
        visits_pipeline("drop", around=around)
    for encoder in ("drop", TargetEncoder()):
        with pytest.raises(ValueError, match="picks its own rows"):
            visits_pipeline(encoder, around=around, unit="patient")


def test_a_search_within_a_pipeline_takes_ids_that_are_passed_through():
    search = visits_pipeline("passthrough", around=in_search, unit="patient")
    assert search.best_estimator_._learnt.size == pytest.approx(200, abs=40)


def test_categories_of_mixed_types():
    x = FRAME.assign(kind=pd.Categorical(pd.Series(["a", 0, "b"] * len(FRAME))[: len(FRAME)]))
    mixed, texts = (
        PrivateRegressor(**QUICK, random_state=0).fit(own, FRAME.a).predict(own)
        for own in (x, x.astype({"kind": str}))
    )
    np.testing.assert_array_equal(mixed, texts)
