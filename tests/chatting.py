"""A tiny GPT-2 whose tokens are bytes, so that a test can spell out what it should be given."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
END = 256


def save_model(folder="tiny", template=None, width=16, positions=96):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = {letter: byte for byte, letter in bytes_to_unicode().items()}
    tokenizer = transformers.GPT2Tokenizer(vocabulary | {"<|endoftext|>": END}, [])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    shape = {"n_embd": width, "n_layer": 1, "n_head": 2, "n_positions": positions}
    config = transformers.GPT2Config(
        vocab_size=257, bos_token_id=END, eos_token_id=END, initializer_range=0.2, **shape
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


def write(name, records):
    lines = (own if isinstance(own, str) else json.dumps(own) for own in records)
    Path(name).write_text("\n".join(lines) + "\n", errors="surrogateescape")


def spelled(*turns):
    """The ids of a chat in the plain template, and whether each is part of an answer."""
    parts = [([END], False)]
    for question, answer in zip(turns[::2], turns[1::2], strict=True):
        parts += [(f"User: {question}\nAssistant:".encode(), False)]
        parts += [([*f" {answer}".encode(), END], True), (b"\n", False)]
    ids, learnt = zip(*((i, flag) for own, flag in parts for i in own), strict=True)
    return torch.tensor(ids), torch.tensor(learnt)


def answer_losses(model, *turns):
    ids, learnt = spelled(*turns)
    logits = model(input_ids=ids[None]).logits[0, :-1]
    return F.cross_entropy(logits, ids[1:], reduction="none")[learnt[1:]]


def in_float64(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).double().eval()
