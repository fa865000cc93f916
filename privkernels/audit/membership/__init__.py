"""Membership inference: can a model's answers tell who was in its training data?"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._version import __version__
from ...data.examples import Examples
from ...dp.accounting.correlation import Plan
from ...methods import CONFIGS, AdvRegConfig, DPSGDConfig
from ...methods.advreg.step import members as kept_by_advreg
from ...methods.registry import method_of
from ...models.blocks import evaluating
from ...runtime.snapshot import unchanged
from ...training.checkpoints import FREE_ON_RESUME
from ...training.config import RunConfig
from ...training.finished import FinishedRun
from ...training.run_folder import RunFolder
from ...training.trainer import seeded
from . import attacks, findings, roc
from .canaries import canary_audit
from .shadows import shadow_outputs

Pair = tuple[Any, Any]
Model = Callable[[Tensor], Tensor]
FEWEST = 10
# What a shadow model does not depend on. The records are named by their fingerprint.
INCIDENTAL = {"seed", "validation", "record", "preparation", *FREE_ON_RESUME}


def _members(config: RunConfig, records: int) -> np.ndarray:
    """The training rows that the model learns from."""
    return (
        kept_by_advreg(config, records) if isinstance(config, AdvRegConfig) else np.arange(records)
    )


def _check(member: np.ndarray, shadows: int) -> None:
    if shadows and (shadows < 4 or shadows % 2):
        raise ValueError(f"shadows must be 0, or an even number of at least 4, not {shadows}")
    if min(member.sum(), (~member).sum()) < FEWEST:
        raise ValueError(f"an audit needs at least {FEWEST} members and {FEWEST} non-members")


def _attack(
    target: np.ndarray,
    labels: np.ndarray,
    member: np.ndarray,
    shadows: tuple[np.ndarray, np.ndarray],
    seed: int,
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The results, and each attack's scores."""
    fold = np.random.default_rng([seed, 1]).random(len(target)) < 0.5
    evidence = attacks.Evidence(target, labels, *shadows, fold, ~member)
    chosen = attacks.ALL if len(shadows[0]) else attacks.WITHOUT_SHADOWS
    scores = {name: attack(evidence) for name, attack in chosen.items()}
    table = {name: roc.summary(values, member) for name, values in scores.items()}
    strongest = max(table, key=lambda name: table[name]["auc"])
    results = {
        "auc": table[strongest]["auc"],
        # Wider than the attack's own, since the best of several was picked.
        "auc_interval": roc.auc(scores[strongest], member, roc.RISK / len(table))[1],
        "advantage": max(row["advantage"] for row in table.values()),
        **{name: max(row[name] for row in table.values()) for name in roc.RATES},
        "strongest_attack": strongest,
        "members": int(member.sum()),
        "non_members": int((~member).sum()),
        "shadow_models": len(shadows[0]),
        "attacks": table,
    }
    return results, scores


def audit_membership(
    run: str | Path,
    *,
    shadows: int = 8,
    canaries: int = 1_000_000,
    cache: str | Path | None = None,
    seed: int = 0,
    model: str | None = None,
    trust_code: bool = False,
    device: str | None = None,
) -> dict[str, Any]:
    """Attacks a finished run, with its training records as members and its test records as
    non-members.

    The two must come from one distribution.

    Args:
        run: The run folder.
        shadows: Shadow models to train by the run's recipe: 0, or an even number from 4.
        canaries: For a DP-SGD run, the canaries that its mechanism is tested on. 0 skips that.
        cache: A folder for the shadow models' outputs. By default the run's own.
        seed: Fixes the random choices.
        model: The run's architecture, as MODULE:FUNCTION, if its model was given in Python.
        trust_code: Allow importing the model code that the run names, even though this machine has
            no record of training it.
        device: cpu, cuda or cuda:N. By default a GPU if there is one.

    Returns:
        The strongest attack's `auc`, `advantage` and true-positive rates, the same for each of
        `attacks`, a `verdict`, and the path of the `report`. No privacy guarantee covers these
        results.

    Raises:
        ValueError: The folder is not a finished run of a suitable kind, or its data has changed.
    """
    if canaries < 0 or seed < 0:
        raise ValueError("canaries and seed must be at least 0")
    finished = FinishedRun(run, model=model, device=device, trust_code=trust_code)
    config, splits = finished.config(CONFIGS[finished.settings.method]), finished.splits()
    method, train, test = method_of(config), splits["train"], splits["test"]
    pool = train.followed_by(test)
    # Records that the recipe set aside are neither members nor non-members.
    rows = np.concatenate([_members(config, len(train)), np.arange(len(train), len(pool))])
    _check(rows < len(train), shadows)
    # In an order that says nothing of the split, so that runs with other seeds share shadows.
    order = dataclasses.replace(pool, units=None).hashes("membership").argsort(kind="stable")
    task, places = finished.classification(pool[order]), order.argsort()[rows]

    def train_shadow(number: int, half: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own: Any = dataclasses.replace(
            config, seed=1 << 32 | number, batch_size=min(config.batch_size or 1, len(half))
        )
        if hasattr(own, "noise_seed"):
            own.noise_seed = number
        learner = dataclasses.replace(task.with_model(finished.fresh(own.seed)), units=None)
        method.trainer(own, learner[half]).fit()
        trained_on = half[_members(own, len(half))]
        return attacks.confidence(method.outputs(own, learner), task.y), trained_on

    folder = finished.folder.audit("membership")
    recipe = {k: v for k, v in vars(finished.settings).items() if k not in INCIDENTAL}
    outputs, inside = shadow_outputs(
        train_shadow,
        len(pool),
        shadows,
        Path(cache).expanduser() if cache else folder.path / "shadows",
        [__version__, recipe, pool[order].fingerprint()],
    )
    target = attacks.confidence(method.outputs(config, task), task.y)
    member, seen = rows < len(train), (outputs[:, places], inside[:, places])
    results, scores = _attack(target[places], task.y[places].numpy(), member, seen, seed)
    metrics = finished.folder.read_json("metrics.json")
    results |= findings.against_guarantee(results, metrics)
    if isinstance(config, DPSGDConfig) and canaries:
        by_person = train.units is not None
        results |= canary_audit(
            config, Plan.of(metrics), by_person=by_person, count=canaries, seed=seed
        )
        results["epsilon"] = metrics["epsilon"]
    labels = np.array(train.classes)[train.y[rows[member]]]
    return findings.write(folder, results, scores, member, rows[member], labels)


def audit_model_membership(
    model: Model,
    members: Pair,
    non_members: Pair,
    *,
    train: Callable[[Tensor, Tensor], Model] | None = None,
    shadows: int = 8,
    out: str | Path | None = None,
    batch_size: int = 256,
    seed: int = 0,
) -> dict[str, Any]:
    """The membership audit for any classifier.

    Args:
        model: A function from inputs to logits [B, C].
        members: Its training records, as (inputs, class indices).
        non_members: Other records from the same distribution.
        train: From (x, y) to a new model that is trained like the target. Without it only the
            attacks that need no shadow models run.
        shadows: How many such models to train.
        out: A folder for the report and the shadow models' outputs. Use another when `train`
            changes.
        batch_size: The batch size for running the models.
        seed: Fixes the random choices.

    Returns:
        As `audit_membership`.

    Raises:
        ValueError: There are under ten members or non-members, or the shapes do not fit.
    """
    x, y = (
        torch.cat([torch.as_tensor(a), torch.as_tensor(b)])
        for a, b in zip(members, non_members, strict=True)
    )
    if any(len(inputs) != len(labels) for inputs, labels in (members, non_members)):
        raise ValueError("members and non_members must each have one label for each input")
    member, shadows = np.arange(len(y)) < len(members[1]), shadows if train else 0
    _check(member, shadows)

    def confidences(function: Model) -> np.ndarray:
        logits = _logits(function, x, batch_size)
        if y.ndim != 1 or y.is_floating_point() or y.min() < 0 or y.max() >= logits.shape[1]:
            raise ValueError(f"labels must be whole numbers from 0 to {logits.shape[1] - 1}")
        return attacks.confidence(logits, y.long().cpu())

    def train_shadow(number: int, half: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert train is not None
        with seeded(number):
            return confidences(train(x[half], y[half])), half

    target, folder = confidences(model), RunFolder(out, secret=True) if out else None
    fingerprint = Examples(x.double().cpu().numpy(), y.cpu().numpy()).fingerprint() if out else ""
    cache = folder.path / "shadows" if folder else None
    seen = shadow_outputs(train_shadow, len(y), shadows, cache, fingerprint)
    results, scores = _attack(target, y.cpu().numpy(), member, seen, seed)
    rows = np.flatnonzero(member)
    return findings.write(folder, results, scores, member, rows, y.cpu().numpy()[rows])


@torch.no_grad()
def _logits(model: Model, x: Tensor, batch_size: int) -> Tensor:
    module = model if isinstance(model, nn.Module) else nn.Identity()
    device = next(module.parameters(), x).device
    with unchanged(module), evaluating(module):
        logits = torch.cat([model(part.to(device)).cpu() for part in x.split(batch_size)])
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise ValueError(f"model must return logits of shape [B, C], not {list(logits.shape)}")
    return logits
