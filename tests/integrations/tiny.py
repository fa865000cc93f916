"""Small Hugging Face models and data, and DP-SGD's step on them one record at a time."""

import contextlib
import copy
from unittest import mock

import datasets
import numpy as np
import tokenizers
import torch
import transformers as hf
from oracle import flat

from privkernels.dp.mechanism.sampling import PoissonSampler

WORDS = ["[PAD]", "[EOS]", *"abcdefghij"]
BOUND, SIZE = 0.3, {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1}


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", eos_token="[EOS]")


def model(kind="causal"):
    torch.manual_seed(0)
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, **SIZE}
    if kind == "causal":
        config = hf.LlamaConfig(intermediate_size=8, bos_token_id=1, **small)
        return hf.LlamaForCausalLM(config)
    if kind == "seq2seq":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, **SIZE}
        config = hf.T5Config(dropout_rate=0.0, decoder_start_token_id=0, **sizes)
        return hf.T5ForConditionalGeneration(config)
    calm = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = hf.BertConfig(intermediate_size=8, num_labels=len(WORDS), **calm, **small)
    return {"masked": hf.BertForMaskedLM, "tokens": hf.BertForTokenClassification}[kind](config)


def records(count=12):
    draws = np.random.default_rng(0)
    ids = [draws.integers(2, len(WORDS), draws.integers(4, 9)).tolist() for _ in range(count)]
    return [
        {"input_ids": own, "labels": [-100] * (i % 3) + own[i % 3 :], "who": f"p{i % 5}"}
        for i, own in enumerate(ids)
    ]


def texts():
    def text(ids):
        return "".join(f"{WORDS[i]} " for i in ids)

    return datasets.Dataset.from_list(
        [
            {
                "prompt": text(ids[:2]),
                "chosen": text(ids[2:]),
                "rejected": text(ids[:0:-2]),
                "who": r["who"],
            }
            for r in records()
            for ids in [r["input_ids"]]
        ]
    )


def arguments(kind=hf.TrainingArguments, **changes):
    usual = {
        "output_dir": "out", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2,
        "max_steps": 3, "optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant",
        "use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no",
        "bf16": False,
    }  # fmt: skip
    return kind(**usual | changes)


def own_loss(model, record):
    return model(**{k: torch.tensor([record[k]]) for k in ("input_ids", "labels")}).loss


@contextlib.contextmanager
def drawn():
    """Each draw, as its units' rows."""
    draws, sample = [], PoissonSampler.sample

    def spy(self, stream):
        rows, counts = sample(self, stream)
        draws.append(np.split(rows, counts.cumsum())[:-1])
        return rows, counts

    with mock.patch.object(PoissonSampler, "sample", spy):
        yield draws


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def expected_change(model, data, draws, batch, loss=own_loss, lr=0.5):
    model = copy.deepcopy(model).double()
    for part in model.modules():
        vars(part).pop("forward", None)  # TRL's, which calls the model that it was made for
    start = flat(parameters := trainable(model)).detach().clone()
    for draw in draws:
        total = torch.zeros_like(start)
        for rows in draw:
            mean = sum(loss(model, data[row]) for row in rows.tolist()) / len(rows)
            grad = flat(torch.autograd.grad(mean, parameters, materialize_grads=True))
            total += grad / max(1, grad.norm() / BOUND)
        moved = flat(parameters).detach() - lr * total / batch
        torch.nn.utils.vector_to_parameters(moved, parameters)
    return flat(parameters).detach() - start
