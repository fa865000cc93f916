"""Extraction: does a language model give away secrets that were planted in its training data?"""

import dataclasses
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...data.examples import Examples
from ...dp.preparation import Preparation
from ...methods import DPSGDConfig, PlainConfig
from ...methods.registry import method_of
from ...models import language
from ...tasks.language import Language
from ...tasks.task import Public
from ...training.config import AnyTaskConfig
from ...training.finished import LanguageRun, saved_config
from ...training.private import Private
from ...training.settings import ModelSettings, resolve
from ...training.trainer import seeded
from ...training.written import make_task, packer_for
from . import findings
from .canaries import attack, draw, planted

MOST = 10_000  # canaries, copies of one, or references
OWN_TO_A_METHOD = ("batch_size", "lr", "optimizer")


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
    settings = resolve(ModelSettings, config)
    with seeded(config.seed):
        model = language.load(
            settings.model,
            settings.lora_rank,
            settings.quantize,
            settings.device,
            settings.bfloat16,
        ).to(config.device)
    recipe, method = run.recipe_for(model), method_of(config)
    task = make_task(model, run.format, examples, recipe, packer_for(model, recipe))
    if isinstance(config, DPSGDConfig) and task.owners is not None:
        task.public = Public(int(task.owners.max()) + 1, len(task), Preparation())
    batch_size = config.batch_size and min(config.batch_size, task.size)
    config = method.complete(dataclasses.replace(config, batch_size=batch_size), task)
    trainer = method.trainer(config, task)
    steps = trainer.advance(range(trainer.steps))
    for _ in tqdm(steps, config.method, trainer.steps, unit="step", disable=None):
        pass
    trainer.rule.close()
    rule = trainer.rule
    return task, {"epsilon": rule.epsilon(rule.steps)} if isinstance(rule, Private) else {}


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

    Args:
        run: The run folder.
        repeats: How often a secret is planted, for each kind of secret.
        canaries: Secrets of each kind, beside as many controls that are never planted.
        digits: The number of digits in a secret.
        references: Other secrets that each is ranked among.
        share: The share of the units to train on. A smaller share saves time.
        epsilon: The budget of the private model. By default the run's, or 8.
        seed: Fixes the random choices.
        device: cpu, cuda or cuda:N. By default a GPU if there is one.

    Returns:
        Each model's exposures and extracted secrets, and the path of the `report`. No privacy
        guarantee covers these results.

    Raises:
        ValueError: The folder is not a finished run of a suitable kind, or its data has changed.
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
        print(f"Training and attacking the model {findings.MODELS[name]}.", file=sys.stderr)
        task, spent = _trained(finished, config, examples)
        loss = make_task(task.model, task.format, test, finished.recipe_for(task.model)).outputs()
        results |= {f"{name}_test_loss": loss.mean().item(), **spent}
        attacks[name] = attack(task, drawn)
        del task  # before the next model is loaded
    folder = finished.folder.audit("extraction")
    return findings.write(folder, results, drawn, attacks, finished.manifest.unit)
