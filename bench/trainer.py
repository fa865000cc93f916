"""A private Trainer beside the stock one and Opacus, on texts of varied lengths.

Each case runs in a process of its own, and the cases take turns. Time is the mean step after a
warm-up. Memory is the peak, less what the imports took.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import torch.nn.functional as F
import transformers as hf
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import privkernels as pk

SIZES = {
    "vocab_size": 8000, "hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4,
    "num_attention_heads": 4, "use_cache": False,
}  # fmt: skip
MICRO_BATCH, ACCUMULATION, WARM_UP = 8, 4, 4
KINDS = ("stock", "stock, by length", "private", "opacus")


def texts() -> list[dict[str, Any]]:
    draws = np.random.default_rng(0)
    lengths = draws.lognormal(4, 0.5, 3200).clip(8, 192).astype(int)
    return [{"input_ids": torch.from_numpy(draws.integers(1, 8000, n))} for n in lengths]


def collate(records: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    ids = pad_sequence([record["input_ids"] for record in records], batch_first=True)
    ids = F.pad(ids, (0, -ids.shape[1] % 8))
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.where(ids > 0, -100),
    }


class Clock(hf.TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.marks.append(time.perf_counter())


def with_trainer(kind: str, model: Any, steps: int, clock: Clock) -> None:
    with tempfile.TemporaryDirectory() as folder:
        args = hf.TrainingArguments(
            folder,
            per_device_train_batch_size=MICRO_BATCH,
            gradient_accumulation_steps=ACCUMULATION,
            max_steps=steps,
            train_sampling_strategy="group_by_length" if "length" in kind else "random",
            save_strategy="no",
            disable_tqdm=True,
        )
        parts = {"train_dataset": texts(), "data_collator": collate, "callbacks": [clock]}
        if kind == "private":
            privacy = pk.Privacy(noise_multiplier=1.0, accountant="rdp")
            pk.private(hf.Trainer)(model, args, privacy=privacy, **parts).train()
        else:
            hf.Trainer(model, args, **parts).train()


def with_opacus(model: Any, steps: int, clock: Clock) -> None:
    import opacus

    loader = DataLoader(texts(), MICRO_BATCH, shuffle=True, collate_fn=collate)
    model, optimizer, loader = opacus.PrivacyEngine().make_private(
        module=model.train(),
        optimizer=torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True),
        data_loader=loader,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
    )
    for turn, batch in zip(range(1, steps * ACCUMULATION + 1), loader, strict=False):
        labels = F.pad(batch.pop("labels")[:, 1:], (0, 1), value=-100)
        losses = F.cross_entropy(
            model(**batch).logits.flatten(0, 1), labels.ravel(), reduction="none"
        )
        (losses.view_as(labels).sum(1) / (labels >= 0).sum(1)).mean().backward()
        optimizer.signal_skip_step(bool(turn % ACCUMULATION))
        optimizer.step()
        optimizer.zero_grad()
        if not turn % ACCUMULATION:
            clock.on_step_end()


def resident(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def measure(kind: str, tuning: str, steps: int) -> tuple[float, float]:
    warnings.simplefilter("ignore")
    pk.private(hf.Trainer)
    before, model = resident("VmRSS"), hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))
    if tuning == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    clock = Clock()
    if kind == "opacus":
        with_opacus(model, WARM_UP + steps, clock)
    else:
        with_trainer(kind, model, WARM_UP + steps, clock)
    return (clock.marks[-1] - clock.marks[WARM_UP - 1]) / steps, resident("VmHWM") - before


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        print(json.dumps(measure(*given.one, given.steps)))
        sys.exit()
    print("| tuning | trainer | step | ÷ stock | memory | ÷ stock |\n" + "| --- " * 6 + "|")
    for tuning in ("lora", "full"):
        runs: dict[str, list[list[float]]] = {kind: [] for kind in given.kinds}
        for kind in given.kinds * given.repeats:
            command = [sys.executable, __file__, f"--steps={given.steps}", "--one", kind, tuning]
            runs[kind].append(json.loads(subprocess.check_output(command).splitlines()[-1]))
        found = {k: [*map(statistics.median, zip(*own, strict=True))] for k, own in runs.items()}
        for kind, (seconds, memory) in found.items():
            print(
                f"| {tuning} | {kind} | {seconds:.2f} s | {seconds / found['stock'][0]:.2f} | "
                f"{memory:.0f} MB | {memory / found['stock'][1]:.2f} |",
                flush=True,
            )
