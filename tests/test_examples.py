"""The manual's snippets and the examples run, and the benchmarks' rivals agree with the ops."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch

import privkernels as pk
from experiments.visits import visits
from privkernels.bench import ops

ROOT = Path(__file__).parents[1]


def test_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for snippet in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        exec(snippet, scope)
    assert 2.9 < scope["engine"].get_epsilon(1e-5) <= 3


def test_readme_commands(cli, monkeypatch):
    monkeypatch.setattr("privkernels.bench.steps.Workload.suits_opacus", False)  # it takes 30 s
    visits(1500, 1000, 0).assign(readmitted=[0, 1] * 750).to_excel("visits.xlsx", index=False)
    visits(9, 5, 1).to_csv("new-visits.csv", index=False)
    shorter = {
        "train dpsgd": "--epochs 1 --accountant rdp",
        "audit membership": "--shadows 0",
        "bench --suite": "--only mlp --seconds 0.01",
    }
    lines = re.findall(r"^privkernels (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(lines) > 3
    for words in (shlex.split(line, comments=True) for line in lines):
        assert cli(" ".join([*words, shorter.get(" ".join(words[:2]), "")]))


@pytest.fixture
def example(scratch, monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", line.split())
        runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")
        return [float(number) for number in re.findall(r"\d+\.\d+", capsys.readouterr().out)]

    return run


@pytest.fixture
def transformers(scratch):
    """With a table of sentences, and their tokenizer in the folder tiny."""
    library = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    vocabulary = {word: number for number, word in enumerate(words)}
    library.BertTokenizer(vocabulary, bos_token="[CLS]", eos_token="[PAD]").save_pretrained("tiny")
    Path("a.tsv").write_text("sentence\tlabel\n" + "bad film\t0\ngood film\t1\n" * 300)
    return library


def test_the_language_model_example(example, transformers):
    config = transformers.GPT2Config(vocab_size=8, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    before, after, epsilon = example("finetune_distilgpt2.py a.tsv --model tiny")
    assert after < before
    assert 7.9 < epsilon <= 8


def test_the_per_person_example(example, transformers):
    shape = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=8, num_hidden_layers=1, **shape)
    transformers.BertModel(config).save_pretrained("tiny")
    *_, success = example("per_person.py a.tsv a.tsv --model tiny --epochs 2 --epsilon 1")
    assert 50 < success < 60


def test_the_lora_example(example, transformers):
    pytest.importorskip("peft")
    shape = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(
        vocab_size=8, num_hidden_layers=1, initializer_range=0.3, **shape
    )
    transformers.BertModel(config).save_pretrained("tiny")
    assert example("pdsgd_lora.py a.tsv a.tsv --model tiny --attempts 60")[0] > 90


@pytest.mark.parametrize("page", ["pdsgd", "membership", "cmim", "pkd", "infoscissors"])
def test_method_pages(scratch, page):
    x = torch.randn(256, 1, 8, 8)
    y = (x.mean((1, 2, 3)) > 0).long()

    def network():
        layers = [torch.nn.Linear(64, 64) for _ in range(3)]
        return torch.nn.Sequential(torch.nn.Flatten(), *layers, torch.nn.Linear(64, 10))

    model, loader = network(), list(zip(x.split(64), y.split(64), strict=True))
    before = model[1].weight.clone()
    scope = {"pk": pk, "torch": torch, "F": torch.nn.functional, "x": x, "y": y, "model": model}
    scope |= {"x_test": -x, "y_test": 1 - y, "teacher": network(), "loader": loader}
    scope |= {"train_like_it": lambda x, y: network()}
    for snippet in re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S):
        exec(snippet, scope)
    assert "result" in scope or not torch.equal(before, model[1].weight)


def test_opacus_import_paths():
    imports = re.search(r"```python\n(.*?)```", (ROOT / "docs/migration.md").read_text(), re.DOTALL)
    scope = {}
    exec(imports[1], scope)
    assert all(getattr(pk, name) is value for name, value in scope.items() if name[0] != "_")


@pytest.mark.parametrize(
    "make",
    [lambda: ops.ghost(3, 4, 20, 21), lambda: ops.sqdist(3, 4, 5), lambda: ops.count(30, 2),
     lambda: ops.cka(2, 9, 5), lambda: ops.cmi(12, 4, 3), lambda: ops.club(5, 7)],
)  # fmt: skip
def test_the_eager_rival_agrees(make):
    case = make()
    torch.testing.assert_close(
        case.bind(case.fused)(), case.bind(case.eager)(), check_dtype=False, atol=1e-5, rtol=1e-5
    )
