"""The examples run, and the benchmarks' rivals agree with the ops."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from privkernels.bench import ops

ROOT = Path(__file__).parents[1]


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


@pytest.mark.parametrize(
    "make",
    [lambda: ops.ghost(3, 4, 20, 21), lambda: ops.sqdist(3, 4, 5), lambda: ops.count(30, 2),
     lambda: ops.cka(2, 9, 5), lambda: ops.cmi(12, 4, 3), lambda: ops.club(5, 7),
     lambda: ops.cka_both_ways(2, 9, 5), lambda: ops.sqdist_by_products(3, 30, 5)],
)  # fmt: skip
def test_the_eager_rival_agrees(make):
    case = make()
    torch.testing.assert_close(
        case.bind(case.fused)(), case.bind(case.eager)(), check_dtype=False, atol=1e-5, rtol=1e-5
    )
