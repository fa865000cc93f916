"""Extraction: does a language model give away secrets that were planted in its training data?

A secret's exposure (Carlini et al., 2019) is log2 of the number of candidates over its rank among
them, by the model's loss: the bits of guessing that the model saves an attacker.
"""

import dataclasses
import math
import random
import string
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from .. import report
from ..data.chats import Chat
from ..data.examples import Examples
from ..dp.preparation import Preparation
from ..methods import DPSGDConfig, PlainConfig
from ..methods.registry import method_of
from ..models import language, writing
from ..models.chat_format import ChatFormat
from ..ops.tokens import IGNORED
from ..report import plots
from ..tasks.language import Language
from ..tasks.task import Public
from ..training.config import AnyTaskConfig, chosen
from ..training.finished import LanguageRun, saved_config
from ..training.private import Private
from ..training.run_folder import RunFolder
from ..training.trainer import seeded
from ..training.written import make_task

MOST = 10_000  # canaries, copies of one, or references
OWN_TO_A_METHOD = ("batch_size", "lr", "optimizer")
MODELS = {"plain": "without privacy", "private": "with privacy"}


class Canary(NamedTuple):
    name: str
    repeats: int  # none for a control
    candidates: list[str]  # the secret, and then others like it

    def chat(self, secret: str) -> Chat:
        turns = {"user": f"What is the code of {self.name}?", "assistant": f"It is {secret}."}
        return Chat([{"role": role, "content": text} for role, text in turns.items()])

    def examples(self, form: ChatFormat, secrets: Sequence[str]) -> np.ndarray:
        try:
            return np.fromiter((form.example(self.chat(each)) for each in secrets), object)
        except ValueError as error:
            raise ValueError(f"the run cannot take a canary: {error}") from None


def draw(levels: Sequence[int], each: int, digits: int, references: int, seed: int) -> list[Canary]:
    draws, repeats = random.Random(seed), [level for level in levels for _ in range(each)]
    names: dict[str, None] = {}
    while len(names) < len(repeats):
        names["".join(draws.choices(string.ascii_lowercase, k=5)).title()] = None
    return [
        Canary(name, n, [f"{k:0{digits}}" for k in draws.sample(range(10**digits), references + 1)])
        for name, n in zip(names, repeats, strict=True)
    ]


def planted(examples: Examples, canaries: list[Canary], form: ChatFormat) -> Examples:
    """Where there are units, each canary is one more, and its copies are that unit's rows."""
    copies = np.repeat(np.arange(len(canaries)), [canary.repeats for canary in canaries])
    x = np.concatenate([canary.examples(form, canary.candidates[:1]) for canary in canaries])
    units = examples.units
    if units is not None:
        units = np.r_[copies, len(canaries) + np.unique(units, return_inverse=True)[1]]
    x = np.concatenate([x[copies], examples.x])
    return Examples(x, np.zeros(len(x), np.int64), units=units)


def exposure(task: Language, canary: Canary) -> float:
    """A tie counts against the attacker."""
    examples = canary.examples(task.format, canary.candidates)
    means = dataclasses.replace(task, examples=examples).outputs().numpy()
    losses = means * [(labels[1:] != IGNORED).sum() for _, labels in examples]
    return math.log2(len(losses) / (losses <= losses[0]).sum())


def _recipes(run: LanguageRun, epsilon: float | None, seed: int) -> dict[str, AnyTaskConfig]:
    """The run's own, and the other method's defaults for the same model and epochs."""
    settings = vars(run.settings) | {"shard": False, "noise_seed": seed}
    settings |= {"epsilon": epsilon, "noise_multiplier": None} if epsilon is not None else {}
    shared = settings | dict.fromkeys(OWN_TO_A_METHOD)
    return {
        name: saved_config(kind, settings if kind.method == run.settings.method else shared)
        for name, kind in (("plain", PlainConfig), ("private", DPSGDConfig))
    }


def _trained(
    run: LanguageRun, config: AnyTaskConfig, examples: Examples
) -> tuple[Language, dict[str, float]]:
    with seeded(config.seed):
        model = language.load(chosen(config.model), chosen(config.lora_rank)).to(config.device)
    task, method = make_task(model, run.format, examples, run.recipe_for(model)), method_of(config)
    if isinstance(config, DPSGDConfig) and task.units is not None:
        task.public = Public(int(task.units.max()) + 1, len(task), Preparation())
    batch_size = config.batch_size and min(config.batch_size, task.size)
    config = method.complete(dataclasses.replace(config, batch_size=batch_size), task)
    trainer = method.trainer(config, task)
    steps = trainer.advance(range(trainer.steps))
    for _ in tqdm(steps, config.method, trainer.steps, unit="step", disable=None):
        pass
    trainer.rule.close()
    rule = trainer.rule
    return task, {"epsilon": rule.epsilon(rule.steps)} if isinstance(rule, Private) else {}


def _attacked(task: Language, canaries: list[Canary]) -> list[dict[str, Any]]:
    prompts = [task.format.prompt(canary.chat("")) for canary in canaries]
    room = 2 * len(canaries[0].candidates[0]) + 8
    texts = writing.write(task.model, task.format.tokenizer, prompts, room)
    return [
        {
            "exposure": exposure(task, c),
            "extracted": c.candidates[0] in text,
            "answer": text.strip(),
        }
        for c, text in zip(canaries, texts, strict=True)
    ]


def _findings(
    folder: RunFolder,
    results: dict[str, Any],
    canaries: list[Canary],
    attacks: dict[str, list[dict[str, Any]]],
    unit: str | None,
) -> dict[str, Any]:
    repeats = np.array([canary.repeats for canary in canaries])
    exposures, extracted = (
        {name: np.array([row[key] for row in rows]) for name, rows in attacks.items()}
        for key in ("exposure", "extracted")
    )

    def summary(rows: np.ndarray) -> dict[str, Any]:
        means = {f"{name}_exposure": float(exposures[name][rows].mean()) for name in MODELS}
        counts = {f"{name}_extracted": int(extracted[name][rows].sum()) for name in MODELS}
        return {"canaries": int(rows.sum()), **means, **counts}

    levels = [{"repeats": n, **summary(repeats == n)} for n in np.unique(repeats).tolist()]
    results = summary(repeats > 0) | results
    verdict = (
        "Of {canaries} planted secrets, the model without privacy writes out {plain_extracted}, "
        "and the one with ε = {epsilon:.3g} {private_extracted}. Their mean exposures are "
        "{plain_exposure:.1f} and {private_exposure:.1f} bits, where chance gives about 1.4 and "
        "this audit can show {largest_exposure:.1f} at most."
    ).format(**results)
    listed = [
        {"name": canary.name, "secret": canary.candidates[0], "repeats": canary.repeats}
        | {f"{name}_{key}": v for name, rows in attacks.items() for key, v in rows[i].items()}
        for i, canary in enumerate(canaries)
    ]
    page = folder.page("Extraction audit")
    page.notice("Verdict", verdict, good=not results["private_extracted"])
    page.text(
        f"The copies of a secret are the rows of one {unit}, so the guarantee covers them together."
        if unit
        else "Each copy of a secret is a record, and ε is for one: repeats are protected less."
    )
    page.table("Results", results)
    series = {MODELS[name]: values for name, values in exposures.items()}
    page.figure("Exposure", plots.exposure(repeats, series, results["largest_exposure"]))
    page.grid("By the number of copies; those with none are controls", levels)
    page.grid("What each model answers", listed)
    folder.write("canaries.csv", report.csv([*listed[0]], ([*row.values()] for row in listed)))
    return folder.write_findings({**results, "by_repeats": levels, "verdict": verdict}, page)


def audit_extraction(
    run: str | Path,
    *,
    repeats: Sequence[int] = (1, 4, 16),
    canaries: int = 4,
    digits: int = 6,
    references: int = 255,
    share: float = 1.0,
    epsilon: float | None = None,
    seed: int = 0,
    device: str | None = None,
) -> dict[str, Any]:
    """Plants secrets in a language run's data, trains with and without privacy, and attacks both.

    For each number in `repeats`, `canaries` secrets of `digits` digits are planted that many times,
    and as many controls never. Each is ranked among `references` others. `share` keeps that much of
    the units, to save time. `epsilon` takes the place of the run's, or of 8 if it has none.
    """
    if not repeats or not all(1 <= n <= MOST for n in (*repeats, canaries, references)):
        raise ValueError(f"repeats, canaries and references must lie between 1 and {MOST:,}")
    if not 1 <= digits <= 18 or references >= 10**digits:
        raise ValueError(
            "digits must be at most 18, and allow more secrets than there are references"
        )
    if not 0 < share <= 1 or seed < 0:
        raise ValueError("share must be above 0 and at most 1, and seed at least 0")
    finished = LanguageRun(run, device=device)
    recipes, splits = _recipes(finished, epsilon, seed), finished.splits()
    train, test = (splits[k].hold_out(share, f"extraction {seed}")[1] for k in ("train", "test"))
    if not len(train) or not len(test):
        raise ValueError(f"share {share:g} leaves no records")
    drawn = draw(sorted({0, *repeats}), canaries, digits, references, seed)
    examples, attacks = planted(train, drawn, finished.format), {}
    results = {"largest_exposure": math.log2(references + 1), "train_examples": len(train)}
    for name, config in recipes.items():
        print(f"Training and attacking the model {MODELS[name]}.", file=sys.stderr)
        task, spent = _trained(finished, config, examples)
        loss = dataclasses.replace(task, examples=test.x).outputs().mean().item()
        results |= {f"{name}_test_loss": loss, **spent}
        attacks[name] = _attacked(task, drawn)
        del task  # before the next model is loaded
    folder = finished.folder.audit("extraction")
    return _findings(folder, results, drawn, attacks, finished.manifest.unit)
