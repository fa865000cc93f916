"""The manual's snippets run, its commands parse, and the reference leaves nothing out."""

import ast
import dataclasses
import inspect
import json
import os
import re
import shlex
from pathlib import Path

import chatting
import datasets
import dp_accounting
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint
import torch.nn.functional as F
import tyro
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import privkernels as pk
from experiments.visits import visits
from privkernels.cli import COMMANDS, main
from privkernels.cli.examples import EXAMPLES
from privkernels.cli.help import help_text
from privkernels.dp.accounting.composition import parts_of, privacy_profile
from privkernels.dp.accounting.correlation import Plan

pytestmark = pytest.mark.usefixtures("scratch")
ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]}
METHODS = ["pdsgd", "membership", "cmim", "pkd", "infoscissors"]


def blocks(page, *languages):
    found = re.findall(r"```(\w+)\n(.*?)```", PAGES[page], re.DOTALL)
    return [(language, text) for language, text in found if language in languages]


def commands(text):
    lines = re.findall(r"^privkernels (.*)", text.replace("\\\n", " "), re.MULTILINE)
    return [" ".join(shlex.split(line, comments=True)) for line in lines]


def run(page, cli=None, changes=(), **scope):
    """Its snippets in order, and with `cli` its commands among them."""
    scope = {"pk": pk, "torch": torch, "F": F, "results": [], **scope}
    for language, text in blocks(page, "python", *(["sh"] if cli else [])):
        for old, new in dict(changes).items():
            text = text.replace(old, new)
        if language == "python":
            exec(text, scope)
        else:
            scope["results"] += map(cli, commands(text))
    return scope


def network():
    return nn.Sequential(nn.Flatten(), *(nn.Linear(64, 64) for _ in range(3)), nn.Linear(64, 10))


@pytest.fixture
def pictures():
    x = torch.randn(256, 1, 8, 8)
    return {"x": x, "y": (x.mean((1, 2, 3)) > 0).long()}


def test_every_page_with_python_is_run():
    here = {
        "README",
        "patients",
        "customers",
        "own-loop",
        "epsilon",
        "engine",
        "tables",
        "training",
    }
    here |= {"distributed", "dpcap", "ops", "recipes", *METHODS}
    elsewhere = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    for page in PAGES.keys() - here:
        assert not blocks(page, "python") or f'"docs/{page}.md").read_text' in elsewhere, page


def test_every_command_has_only_flags_that_exist():
    lines = [c for page in PAGES for _, text in blocks(page, "sh") for c in commands(text)]
    assert len(lines) > 30
    for line in (line for line in lines if "METHOD" not in line and "--help" not in line):
        kind = COMMANDS[max((name for name in COMMANDS if line.startswith(name)), key=len)]
        known = {"units", *kind.__dataclass_fields__}
        assert {flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", line)} <= known, line


def test_help_shows_every_flag_and_its_examples_parse():
    for name, command in COMMANDS.items():
        text = help_text(name, command)
        assert not re.search(r"\{None|Default: None", text), name
        shown = re.findall(r"^  (--[\w-]+|[A-Z]+)", text, re.MULTILINE)
        assert len(set(shown)) == len(dataclasses.fields(command)), name
        for arguments in EXAMPLES[name]:
            tyro.cli(command, args=arguments.split())


def test_help_starts_with_the_flags_that_matter(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "dpsgd", "--help"])
    flags = re.findall(r"^  (--[\w-]+ ?[A-Z]*)", text := capsys.readouterr().out, re.MULTILINE)
    assert flags[:4] == ["--data PATH", "--label COLUMN", "--unit COLUMN", "--epsilon NUMBER"]
    assert all(line.startswith("  privkernels train dpsgd --") for line in text.splitlines()[-2:])


def test_the_readme(cli):
    chatting.save_model(template="{% for m in messages %}{{ m.content }}{% endfor %}")
    chat = chatting.chat("Hi", "Hello")
    chats = datasets.Dataset.from_list([{"customer": i // 2, "messages": chat} for i in range(256)])
    visits(1500, 1000, 0).assign(readmitted=[0, 1] * 750).to_excel("visits.xlsx", index=False)
    visits(9, 5, 1).to_csv("new-visits.csv", index=False)
    shorter = {
        "train dpsgd": "train dpsgd --epochs 1 --accountant rdp",
        "audit membership": "audit membership --shadows 0",
        "HuggingFaceTB/SmolLM2-135M-Instruct": "tiny",
        "steps=16": "steps=2, max_steps=1",
        "epsilon=8": "epsilon=8, accountant='rdp'",
    }
    scope = run("README", cli, shorter, chats=chats)
    assert scope["noised"]["weight"].shape == (10, 20)
    assert len(scope["results"]) == 3
    assert 7.9 < scope["trainer"].privacy_engine.get_epsilon(1e-5) <= 8
    assert 2.9 < scope["engine"].get_epsilon(1e-5) <= 3


def test_the_tutorial_on_patients(cli):
    scope = run("patients", cli)
    assert scope["results"][0]["epsilon"] <= 3
    assert scope["chances"] == pytest.approx(
        scope["model"].predict_proba(scope["patients"]), abs=1e-4
    )
    assert scope["chances"][0, 1] > 0.7 > 0.2 > scope["chances"][1, 1]


def test_the_tutorial_on_customers(cli):
    chatting.save_model()
    run("customers", cli, {"distilbert/distilgpt2": "tiny --accountant rdp --epochs 1"})
    exact = json.loads(Path("run/private/scores.json").read_text())
    assert exact["test_loss"] < exact["untrained_test_loss"]


def test_the_tutorial_on_a_loop():
    scope = run("own-loop")
    assert 3 < scope["engine"].get_epsilon(1e-5) < 3.5
    assert (scope["model"](scope["x"]).argmax(1) == scope["y"]).float().mean() > 0.85


def test_the_tutorial_on_epsilon(cli):
    plan, strict, loose, _ = run(
        "epsilon",
        cli,
        {"--out strict": "--out strict --epochs 3", "--out loose": "--out loose --epochs 3"},
    )["results"]
    assert strict["attack_success"] < loose["attack_success"]
    success = (
        1 + privacy_profile(*parts_of(Plan(plan["noise_multiplier"], 0.05, 400), 400))[0]
    ) / 2
    assert f"| 3 | {np.ceil(100 * success):.0f}% |" in PAGES["epsilon"]


def test_the_recipes():
    scope = run("recipes", changes={"PrivacyEngine()": "PrivacyEngine(accountant='rdp')"})
    for epsilon, steps_per_round in zip(scope["epsilons"], (2, 4), strict=True):
        step = dp_accounting.PoissonSampledDpEvent(
            1 / steps_per_round, dp_accounting.GaussianDpEvent(2.0)
        )
        oracle = dp_accounting.rdp.RdpAccountant().compose(step, scope["ROUNDS"] * steps_per_round)
        assert epsilon == pytest.approx(oracle.get_epsilon(1e-5), rel=0.01)
    with torch.no_grad():
        x, masks = torch.randn(1000, 10), scope["masks"]
        assert (scope["server"](x).argmax(1) == (x[:, 0] > 0)).float().mean() > 0.7
        right = scope["segmenter"](scope["images"]).argmax(1) == masks
        assert right[masks != -100].float().mean() > 0.7
        assert scope["denoising_losses"]([scope["points"]]).mean() < 0.7  # untrained, about 1


@pytest.mark.parametrize("page", METHODS)
def test_method_pages(page, pictures):
    x, y, model = *pictures.values(), network()
    before, loader = model[1].weight.clone(), list(zip(x.split(64), y.split(64), strict=True))
    others = {"x_test": -x, "y_test": 1 - y, "train_like_it": lambda x, y: network()}
    scope = run(page, **pictures, **others, model=model, teacher=network(), loader=loader)
    assert "result" in scope or not torch.equal(before, model[1].weight)


def test_the_page_on_the_ops():
    scope = run("ops")
    assert scope["weights"].keys() == scope["noised"].keys() == {"weight", "bias"}
    torch.testing.assert_close(scope["similarities"].diag(), torch.ones(3))


def test_the_captioning_page():
    draws = np.random.default_rng(0)
    images = draws.integers(256, size=(80, 16, 16, 3), dtype=np.uint8)
    np.savez("labelled.npz", x=images, y=np.arange(80) % 2)
    shorter = {
        "epsilon=8": "steps=1, init='random', accountant='rdp', max_tokens=5",
        '"labelled.npz"': '"labelled.npz", shots=[1], fine_tune=[]',
    }
    scope = run("dpcap", changes=shorter, dataset=[(image, "a b") for image in images])
    assert scope["metrics"]["private"]


def test_the_engines_page(pictures):
    class MyScale(torch.autograd.Function):
        forward = staticmethod(
            lambda ctx, x, weight: ctx.save_for_backward(x, weight) or x * weight
        )
        backward = staticmethod(lambda ctx, g: (g * ctx.saved_tensors[1], None))

    tokens = {
        "logits": torch.zeros(2, 3, 4),
        "labels": torch.tensor([[0, 1, -100], [2, -100, -100]]),
    }
    scope = run("engine", **pictures, **tokens, model=network(), MyScale=MyScale)
    assert scope["loss"].item() == pytest.approx(np.log(4))
    x, weight = torch.randn(3, 1, 5), torch.randn(5)
    assert scope["scale_rule"](x, x, weight)[weight].shape == (3, 5)


def test_the_pages_on_tables_and_the_trainer(cli, pictures):
    table = visits(1200, 1000, 0).assign(readmitted=["no", "yes"] * 600)[
        ["patient", "age", "ward", "readmitted"]
    ]
    table.to_excel("visits.xlsx", index=False)
    cli(commands(blocks("tables", "sh")[0][1])[0] + " --epochs 1 --accountant rdp")
    frame, few = table[["age", "ward"]], {"epsilon=3": "epsilon=3, epochs=1"}
    names = {"labels": table["readmitted"], "patient_ids": table["patient"], "new_frame": frame}
    assert run("tables", changes=few, frame=frame, **names)["model"].epsilon_ <= 3
    np.savez("other.npz", **pictures)
    assert len(run("training", changes=few, **pictures)["answers"]) == 256


def test_the_sharded_loop(monkeypatch, pictures):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = network()[1:]

        def forward(self, x):
            return self.blocks(x.flatten(1))

    torch.distributed.checkpoint.save(
        (saved := Model()).state_dict(), checkpoint_id="pretrained", no_dist=True
    )
    for name, value in {
        "RANK": 0,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": 1,
        "MASTER_PORT": 0,
        "MASTER_ADDR": "localhost",
    }.items():
        monkeypatch.setenv(name, str(value))
    names = {"os": os, "Model": Model, "fully_shard": fully_shard, "DataLoader": DataLoader}
    try:
        scope = run("distributed", **names, dataset=TensorDataset(*pictures.values()))
        torch.testing.assert_close(scope["model"](pictures["x"]), saved(pictures["x"]))
    finally:
        torch.distributed.destroy_process_group()


def test_opacus_import_paths():
    exec(blocks("migration", "python")[0][1], scope := {})
    assert all(getattr(pk, name) is value for name, value in scope.items() if name[0] != "_")


@pytest.mark.parametrize("module", [pk, pk.ops, pk.losses, pk.sklearn])
def test_every_public_name_documents_its_arguments(module):
    for name in module.__all__:
        value = getattr(module, name)
        assert value.__doc__, name
        if callable(value) and not name.endswith(("Config", "Error")):
            arguments = inspect.signature(value).parameters
            assert not [own for own in arguments if not re.search(rf"\b{own}\b", value.__doc__)], (
                name
            )


def test_no_error_points_to_the_manual():
    """pip does not install docs/, so each message carries its own remedy."""
    for path in ROOT.glob("privkernels/**/*.py"):
        if "docs/" in (source := path.read_text()):
            raised = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Raise))
            assert not any("docs/" in ast.unparse(node) for node in raised), path
