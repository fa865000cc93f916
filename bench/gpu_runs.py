"""The jobs of gpu_check.py that time whole runs: `gpu_runs.py JOB DEVICE`.

A model takes 100 steps with AdamW under bfloat16 autocast, three times: in the plain loop that
people write, in that same loop after `make_private`, and as `train dpsgd` takes them. The private
runs draw Poisson batches and make all their checks. Nothing is downloaded.
"""

import copy
import itertools
import json
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from gpu_check import report
from gpu_jobs import DEVICE, JOB, REAL, attempt, await_turn, free_the_card, verdict
from torch import Tensor, nn
from torch.utils.data import DataLoader

import privkernels as pk
from privkernels import models
from privkernels.methods import registry
from privkernels.models import language
from privkernels.training.setup import Given

STEPS, BATCHES_IN_AN_EPOCH = (100, 25) if REAL else (4, 16)
GOALS = {"ordinary loop": 1.15, "train dpsgd": 1.0}  # times the plain loop
CLASSES, PADDING, END = 10, 0, 1
RATE = 1e-5


@dataclass(frozen=True)
class Case:
    """A model, and random data for it."""

    model: str  # a built-in one, or a model type of transformers if it has `sizes`
    batch: int
    shape: tuple[int, ...] = ()  # of an image or a vector
    tokens: int = 0  # of a text
    sizes: dict[str, int] = field(default_factory=dict)
    lora_rank: int = 0

    @property
    def writes(self) -> bool:
        return self.model in ("gpt2", "llama")

    def tiny(self) -> "Case":
        shape = (3, 32, 32) if len(self.shape) == 3 else self.shape
        sizes = {name: TINY.get(name, size) for name, size in self.sizes.items()}
        return replace(self, batch=3, shape=shape, tokens=min(self.tokens, 16), sizes=sizes)


BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
GPT2 = BASE | {"vocab_size": 50257, "max_position_embeddings": 1024}
VIT = BASE | {"intermediate_size": 3072, "image_size": 224}
ROBERTA = BASE | {"intermediate_size": 3072, "vocab_size": 50265, "max_position_embeddings": 514}
LLAMA = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256,
    "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
}  # fmt: skip
TINY = {
    "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 64,
    "num_attention_heads": 2, "num_key_value_heads": 1, "image_size": 32,
}  # fmt: skip
CASES = {
    "run: mlp": Case("mlp-3", 256, shape=(600,)),
    "run: gpt-2, 128 tokens": Case("gpt2", 32, tokens=128, sizes=GPT2),
    "run: roberta, padded": Case("roberta", 32, tokens=256, sizes=ROBERTA),
    "run: vit-b": Case("vit", 64, shape=(3, 224, 224), sizes=VIT),
    "run: resnet-50": Case("resnet50", 64, shape=(3, 224, 224)),
    "run: wrn-16-4": Case("wrn-16-4", 1024, shape=(3, 32, 32)),
    "run: gpt-2, 1024 tokens": Case("gpt2", 8, tokens=1024, sizes=GPT2),
    "run: llama 1b, lora": Case("llama", 8, tokens=512, sizes=LLAMA, lora_rank=16),
    "run: llama 1b": Case("llama", 8, tokens=512, sizes=LLAMA),
}


def saved_model(case: Case, folder: Path) -> str:
    """Random weights in Hugging Face's format, with a tokenizer whose words are the ids."""
    import tokenizers
    import transformers as hf

    kind: Any = hf.AutoModelForCausalLM if case.writes else hf.AutoModelForSequenceClassification
    special = {"pad_token_id": PADDING, "bos_token_id": END, "eos_token_id": END}
    config = hf.AutoConfig.for_model(case.model, **case.sizes, **special, num_labels=CLASSES)
    with DEVICE:
        model = (hf.AutoModelForImageClassification if case.shape else kind).from_config(config)
    model.bfloat16().save_pretrained(folder)
    if case.shape:
        statistics = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (folder / "preprocessor_config.json").write_text(json.dumps(statistics))
        return f"hf:{folder}"
    words = {str(word): word for word in range(END + 1, config.vocab_size)}
    words |= {"<pad>": PADDING, "<end>": END}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<end>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    named = hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>"
    )
    named.save_pretrained(folder)
    return f"hf:{folder}"


def examples(case: Case, count: int, seed: int) -> list[tuple[np.ndarray, int]]:
    """A classifier's texts have lengths as sentences do. A language model's fill its context, but
    for the token that the trainer ends them with."""
    draws = np.random.default_rng(seed)
    inputs: Any
    if len(case.shape) == 3:
        inputs = draws.integers(256, size=(count, *case.shape), dtype=np.uint8)
    elif case.shape:
        inputs = draws.standard_normal((count, *case.shape), np.float32)
    else:
        varied = draws.lognormal(np.log(case.tokens / 4), 0.5, count).clip(4, case.tokens)
        lengths = np.full(count, case.tokens - 1) if case.writes else varied.astype(int)
        inputs = [draws.integers(END + 1, case.sizes["vocab_size"], length) for length in lengths]
    return [(x, row % CLASSES) for row, x in enumerate(inputs)]


def for_the_trainer(case: Case, rows: list[tuple[np.ndarray, int]]) -> Any:
    labels = np.array([label for _, label in rows])
    if case.shape:
        return np.stack([x for x, _ in rows]), labels
    texts = [" ".join(map(str, ids)) for ids, _ in rows]
    return [{"text": text} for text in texts] if case.writes else (texts, labels)


def padded(rows: list[tuple[np.ndarray, int]]) -> tuple[Tensor, Tensor]:
    """To the longest text of the batch, rounded up to a multiple of 8."""
    ids = nn.utils.rnn.pad_sequence([torch.from_numpy(x) for x, _ in rows], True, PADDING)
    return F.pad(ids, (0, -ids.shape[1] % 8), value=PADDING), torch.tensor([y for _, y in rows])


def loss_of(case: Case, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    if case.writes:
        logits = model(x, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), x.roll(-1, 1).flatten())
    if not case.shape:
        return F.cross_entropy(model(x, attention_mask=(x != PADDING).long()).logits, y)
    outputs = model(x / 128 - 1 if x.dtype == torch.uint8 else x)
    return F.cross_entropy(outputs.logits if case.sizes else outputs, y)


class Runs:
    """The ways to train one case. Each prepares its run, and returns the steps to be taken."""

    def __init__(self, case: Case, folder: Path) -> None:
        self.case, self.name = (
            case,
            saved_model(case, folder / "model") if case.sizes else case.model,
        )
        self.rows = examples(case, BATCHES_IN_AN_EPOCH * case.batch, seed=0)
        # It declares the size, so that the trainer's expected batch is the plain loop's.
        self.schema, classes = folder / "schema.json", {"classes": [*range(CLASSES)]}
        self.schema.write_text(
            json.dumps({"manifest": 1, "size": len(self.rows)} | ({} if case.writes else classes))
        )
        if case.writes:
            self.model = language.load(self.name, case.lora_rank)
        else:
            self.model = models.build(self.name, case.shape, CLASSES).module

    def loop(self, batch: int, optimizer_name: str, *, private: bool) -> Iterator[Tensor]:
        case, model = self.case, copy.deepcopy(self.model).to(DEVICE).train()
        trained = [p for p in model.parameters() if p.requires_grad]
        kind = torch.optim.AdamW if optimizer_name == "adamw" else torch.optim.SGD
        optimizer: torch.optim.Optimizer = kind(trained, lr=RATE)
        collate = None if case.shape else padded
        loader: Any = DataLoader(self.rows, batch, True, collate_fn=collate, pin_memory=REAL)  # type: ignore[arg-type]
        if private:
            model, optimizer, loader = pk.PrivacyEngine().make_private(
                module=model,
                optimizer=optimizer,
                data_loader=loader,
                noise_multiplier=1.0,
                max_grad_norm=1.0,
            )

        def steps() -> Iterator[Tensor]:
            for x, y in itertools.chain.from_iterable(itertools.repeat(loader)):
                x, y = x.to(DEVICE, non_blocking=True), y.to(DEVICE, non_blocking=True)
                optimizer.zero_grad()
                with torch.autocast(DEVICE.type, torch.bfloat16, enabled=REAL):
                    loss = loss_of(case, model, x, y)
                loss.backward()
                optimizer.step()
                yield loss

        return steps()

    def trainer(self, batch: int, optimizer_name: Any) -> Iterator[Tensor]:
        """With its own choice of micro-batch, and without its evaluations and checkpoints."""
        case = self.case
        config = pk.DPSGDConfig(
            model=self.name, batch_size=batch, epochs=STEPS, optimizer=optimizer_name, lr=RATE,
            momentum=0.9 if optimizer_name == "adamw" else 0.0, noise_multiplier=1.0,
            noise="independent", accountant="rdp", lora_rank=case.lora_rank,
            max_tokens=case.tokens or None, device=str(DEVICE), bfloat16=REAL,
            schema=str(self.schema),
        )  # fmt: skip
        data, test = (for_the_trainer(case, own) for own in (self.rows, examples(case, CLASSES, 1)))
        setup = registry.prepare(config, Given(data=data, test_data=test))
        assert not setup.problems, f"the trainer would skip records: {setup.problems[0]}"
        return registry.method_of(config).trainer(setup.config, setup.train).advance(range(STEPS))

    def all(self) -> dict[str, Callable[[int, str], Iterator[Tensor]]]:
        return {
            "plain loop": partial(self.loop, private=False),
            "ordinary loop": partial(self.loop, private=True),
            "train dpsgd": self.trainer,
        }


class Timing(NamedTuple):
    seconds: float
    first_step_seconds: float
    peak_gb: float | None  # that the allocator holds, with the weights and the graphs' pool


def timed(start: Callable[[], Iterator[Tensor]], count: int) -> Timing:
    """Raises if the model leaves the fast path, and runs one example at a time."""
    free_the_card()
    if REAL:
        torch.cuda.reset_peak_memory_stats(DEVICE)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*one example at a time")
        steps, times = start(), []
        for part in (0, 1, count - 1):
            for _ in itertools.islice(steps, part):
                pass
            torch.get_device_module(DEVICE).synchronize(DEVICE)
            times.append(time.perf_counter())
    peak = round(torch.cuda.max_memory_reserved(DEVICE) / 1e9, 2) if REAL else None
    return Timing(round(times[2] - times[0], 4), round(times[1] - times[0], 4), peak)


def compare(runs: Runs) -> None:
    timings: dict[str, Timing] = {}
    for name, start in runs.all().items():
        with attempt(name), warnings.catch_warnings(record=True, action="always") as caught:
            own = timings[name] = timed(partial(start, runs.case.batch, "adamw"), STEPS)
            figures: dict[str, Any] = own._asdict()
            if name in GOALS and (plain := timings.get("plain loop")):
                later = [each.seconds - each.first_step_seconds for each in (own, plain)]
                figures["times_plain"] = round(own.seconds / plain.seconds, 3)
                figures["after_the_first_step"] = round(later[0] / later[1], 3)
                figures["goal"] = GOALS[name]
            met = figures.get("times_plain", 0) <= GOALS.get(name, 0)
            eager = [str(w.message) for w in caught or () if "runs eagerly" in str(w.message)]
            report(JOB, name, verdict(met), **figures, **({"why": eager[0]} if eager else {}))


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, attempt("preparation"):
        runs = Runs(CASES[JOB] if REAL else CASES[JOB].tiny(), Path(folder))
        for name, start in runs.all().items() if REAL else ():
            with attempt(f"{name}'s compilation"):  # in little memory, since the card is shared
                timed(partial(start, 4, "sgd"), 2)
        await_turn()
        compare(runs)


if __name__ == "__main__":
    main()
