import contextlib
import dataclasses
import gc
import importlib.util
import json
import os

import pytest
import torch

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # importing bitsandbytes asks the hub for a kernel

# TEST_DEVICE=cuda runs the tests on a GPU. Otherwise Triton's interpreter stands in for one.
if os.environ.get("TEST_DEVICE", "cpu") == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")
else:
    torch.set_default_device(os.environ["TEST_DEVICE"])

with contextlib.suppress(ImportError):  # the GPU check does without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick", max_examples=25, deadline=None, derandomize=True, database=None,
        suppress_health_check=list(HealthCheck),
    )  # fmt: skip
    settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all the libraries that the tests have imported


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _each_figure_drawn_once():
    """Drawing is a quarter of a small run, so figures with the same words share one drawing."""
    from privkernels.report import Page

    draw, drawn = Page.figure, {}

    def figure(page, heading, figure):
        words = (
            heading,
            *(
                (a.get_title(), a.get_xlabel(), a.get_ylabel(), *a.get_legend_handles_labels()[1])
                for a in figure.axes
            ),
        )
        if words in drawn:
            page._sections.append(drawn[words])
        else:
            draw(page, heading, figure)
            drawn[words] = page._sections[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Page, "figure", figure)
        yield


@pytest.fixture(autouse=True, scope="session")
def _quicker_interpreter():
    """Triton's interpreter spends most of its time patching the language again in every call of a
    device function, and on overflow checks whose assertions are off."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not importlib.util.find_spec("triton"):
        yield
        return
    from triton.runtime import interpreter

    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    builder, scopes = interpreter.interpreter_builder, {}

    def once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", once)
        patch.setattr(
            interpreter.GridExecutor, "__call__", lambda *a, **k: scopes.clear() or launch(*a, **k)
        )
        patch.setattr(
            builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)
        )
        yield


@pytest.fixture(autouse=True, scope="session")
def _keys_apart(tmp_path_factory):
    os.environ["PRIVKERNELS_KEYS"] = str(tmp_path_factory.mktemp("keys"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _own_machine(tmp_path_factory, monkeypatch, request):
    """Seeded tests train equal weights, whose spending one machine would remember."""
    folder = tmp_path_factory.getbasetemp() / "machines" / str(hash(request.node.nodeid))
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture
def cli(capsys, scratch):
    from privkernels.cli import main

    def run(line):
        capsys.readouterr()
        main(line.split())
        output, run.errors = capsys.readouterr()
        return json.loads(output)

    return run


@pytest.fixture
def refusal(cli, capsys):
    def run(line):
        with pytest.raises(SystemExit) as stop:
            cli(line)
        assert stop.value.code == 2
        return capsys.readouterr().err

    return run
