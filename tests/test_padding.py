from pathlib import Path

import chatting
import numpy as np
import pytest
import torch
import transformers
from oracle import flat

import privkernels as pk
from privkernels.methods import registry
from privkernels.runtime.ranks import ALONE, Ranks
from privkernels.tasks import padding
from privkernels.training.setup import Given

pytestmark = pytest.mark.usefixtures("scratch")
CPU, GPU = torch.device("cpu"), torch.device("cuda")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
SIZES = {
    "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1,
    "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0,
}  # fmt: skip
QUICK = {"noise_multiplier": 1.0, "accountant": "rdp", "epochs": 1, "model": "hf:tiny"}


def save(kind, **settings):
    transformers.BertTokenizer(vocab={w: i for i, w in enumerate(WORDS)}).save_pretrained("tiny")
    config = transformers.AutoConfig.for_model(kind, vocab_size=7, **SIZES | settings)
    transformers.AutoModel.from_config(config).save_pretrained("tiny")


@pytest.mark.parametrize("seed", range(20))
def test_every_unit_is_in_one_micro_batch_that_fits(seed):
    draws = np.random.default_rng(seed)
    counts, size = draws.integers(1, 4, draws.integers(1, 60)), int(draws.integers(1, 4))
    widths = 8 * draws.integers(1, 9, counts.sum())
    owners = np.repeat(np.arange(len(counts)), counts)
    shares = [padding.by_width(widths, counts, 12, 400, CPU, Ranks(r, size)) for r in range(size)]
    assert len(set(map(len, shares))) == 1
    pieces = [piece for share in shares for piece in share if len(piece)]
    assert sorted(np.concatenate(pieces)) == [*range(len(counts))]
    for own in (widths[np.isin(owners, piece)] for piece in pieces):
        assert len(own) <= 12
        assert len(own) * own.max() <= 400


def test_a_gpu_bears_more_padding_than_a_cpu():
    widths, counts = np.array([8] * 30 + [64]), np.ones(31, int)
    for device, sizes in ((CPU, [1, 30]), (GPU, [31])):
        assert [*map(len, padding.by_width(widths, counts, 99, 9999, device, ALONE))] == sizes
    assert padding.by_width(widths[:0], counts[:0], 99, 9999, CPU, ALONE) == []


@pytest.mark.parametrize("unit", [None, "person"])
def test_texts_are_cut_by_tokens_and_give_the_step_of_one_at_a_time(unit):
    save("bert")
    lengths = [100 if row < 4 else 1 + row % 5 for row in range(120)]
    rows = [f"{' '.join([WORDS[5 + n % 2]] * n)},{n % 2},p{i // 2}" for i, n in enumerate(lengths)]
    Path("a.csv").write_text("\n".join(["text,label,person", *rows]))
    Path("schema.json").write_text('{"person": "ignore"}')

    def step(**options):
        config = pk.DPSGDConfig(
            data="a.csv", schema="schema.json", text_column="text", model="hf:tiny", unit=unit,
            optimizer="sgd", lr=1, batch_size=40, noise_multiplier=1e-6, noise_seed=0,
            accountant="rdp", **options,
        )  # fmt: skip
        setup = registry.prepare(config)
        before = flat(setup.train.module.parameters())
        registry.method_of(config).trainer(setup.config, setup.train).fit(1)
        return setup.train, flat(setup.train.module.parameters()) - before

    task, moved = step()
    pieces = task.pieces(np.arange(len(task)), task.micro_batch_size)
    shapes = [task.inputs(piece).shape for piece in pieces]
    assert max(rows for rows, _ in shapes) > 64
    assert all(rows * width <= task.micro_batch_tokens for rows, width in shapes)
    assert sum(rows * width for rows, width in shapes) <= 4 * 104 + 116 * 8
    expected = step(micro_batch_size=1)[1]
    assert (moved - expected).norm() < 1e-3 * expected.norm()


def texts(words):
    return ["good bad " * words, "bad"] * 20, [0, 1] * 20


@pytest.mark.parametrize("kind", ["fnet", "nystromformer", "convbert"])
def test_a_classifier_that_sees_its_padding_is_refused_before_any_step(kind):
    save(kind, num_hidden_layers=2, embedding_size=16, initializer_range=0.3)
    for finetune in ("lora", "full"):
        with pytest.raises(pk.PrivacyError, match="changes with the padding"):
            pk.train(pk.DPSGDConfig(**QUICK, finetune=finetune, out="r"), data=texts(2))
    assert not Path("r").exists()
    assert pk.train(pk.PlainConfig(model="hf:tiny", epochs=1), data=texts(2))["steps"]


def test_a_language_model_that_looks_ahead_is_refused():
    chatting.save_model()
    config = transformers.BertConfig(vocab_size=257, initializer_range=0.3, **SIZES)
    transformers.BertLMHeadModel(config).save_pretrained("tiny")
    chatting.write("a.jsonl", [{"text": f"text {number}"} for number in range(40)])
    with pytest.raises(pk.PrivacyError, match="changes with the padding"):
        pk.train(pk.DPSGDConfig(**QUICK, data="a.jsonl", task="language"))


def test_texts_are_cut_to_the_positions_that_roberta_can_use():
    save("roberta", max_position_embeddings=20, pad_token_id=0)
    task = registry.prepare(pk.PlainConfig(model="hf:tiny"), Given(data=texts(30))).train
    assert (task.x != -1).sum(1).max() == 19
    assert task.outputs().isfinite().all()
