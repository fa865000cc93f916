"""What can the server of a split model learn of the device's inputs and predictions?"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ...data.spill import check_fits
from ...methods import CONFIGS
from ...methods.registry import method_of
from ...methods.splitting import deployed
from ...models.blocks import pooled
from ...models.split import SplitModel
from ...ops import _checks as check
from ...report import Page, plots
from ...tasks.supervised import Classify
from ...training.config import SplitModelConfig
from ...training.finished import FinishedRun
from ...training.trainer import seeded
from . import completion, quality, reconstruction
from .device_only import train_alone

FEW = 40  # the published attacker's samples
PUBLISHED, FLOOR = "unstandardised_decoder", "mean_image"
SHOWN = 8


class _Server:
    """Sees r and z for its own labelled images and for the victims, which are held out."""

    def __init__(self, split: SplitModel, own: Classify, victims: Classify, most: int) -> None:
        self.split, self.own, self.victims, self._most = split.eval(), own, victims, most

    @torch.no_grad()
    def observe(self, task: Classify, labels: bool) -> Tensor:
        def seen(rows: np.ndarray) -> Tensor:
            r = self.split.head(task.inputs(rows))
            return pooled(self.split.encoder(r), completion.GRID) if labels else r

        return torch.cat([seen(rows) for rows in task.pieces(np.arange(len(task)), self._most)])

    def steal_labels(self, name: str, sizes: list[int], steps: int) -> list[dict[str, Any]]:
        known, unknown = self.observe(self.own, True), self.observe(self.victims, True)
        labels, rows = self.own.y.to(known.device), []
        for size, kind in tqdm(
            [(n, k) for n in sizes for k in ("linear", "mlp")], name, disable=None
        ):
            classes = len(self.own.classes)
            guesses = completion.complete(
                kind, known[:size], labels[:size], unknown, classes, steps
            )
            accuracy = (guesses.cpu() == self.victims.y).double().mean().item()
            rows.append({"attack": f"{name}_{kind}", "samples": size, "accuracy": accuracy})
        return rows

    def invert(
        self, sizes: list[int], count: int, steps: int
    ) -> tuple[Tensor, dict[tuple[str, int], Tensor]]:
        """The first victims' images in [0, 1], and what each attack makes of them."""
        victims = self.victims[np.arange(min(count, len(self.victims)))]
        each = int(self.split.costs()["bytes_to_server"])
        check_fits(len(self.own) * each * 3, "the attacker's data")
        known, unknown = self.observe(self.own, False), self.observe(victims, False)
        images, originals = (task.inputs(np.arange(len(task))) for task in (self.own, victims))
        eight_bit = self.own.x.dtype == torch.uint8
        low, high = (-2, 255 / 64 - 2) if eight_bit else (images.min().item(), images.max().item())
        span = (high - low) or 1.0
        images, found = (images - low) / span, {}
        trials = [(name, size) for name in reconstruction.BLACK_BOX for size in sizes]
        for name, size in tqdm(trials, "inversion", disable=None):
            attack = reconstruction.BLACK_BOX[name]
            found[name, size] = attack(known[:size], images[:size], unknown, steps)
        few = min(FEW, sizes[-1])
        found[PUBLISHED, few] = reconstruction.decoder(
            known[:few], images[:few], unknown, steps, standardise=False
        )

        def head(x: Tensor) -> Tensor:
            return self.split.head(x * span + low)

        found["ssim_decoder", len(images)] = reconstruction.ssim_decoder(
            head, images, unknown, 2 * steps
        )
        for smooth in reconstruction.SMOOTHNESS:
            found[f"rmle_tv_{smooth:g}", 0] = reconstruction.rmle(
                head, unknown, images.shape[1:], steps, smooth
            )
        found[FLOOR, len(images)] = images.mean(0).expand_as(originals)
        return ((originals - low) / span).clamp(0, 1), {k: v.clamp(0, 1) for k, v in found.items()}


def _sizes(asked: Sequence[int], records: int) -> list[int]:
    if asked and not 2 <= min(asked) <= max(asked) <= records:
        raise ValueError(f"samples must be from 2 to the {records} training records, not {asked}")
    usual = [n for n in (10 * FEW, 100 * FEW) if 2 * n <= records // 2] + [max(1, records // 2)]
    return sorted({min(FEW, records), *(asked or usual)})


def audit_inversion(
    run: str | Path,
    *,
    samples: Sequence[int] = (),
    victims: int = 64,
    steps: int = 500,
    passive_only: bool = False,
    no_device_only: bool = False,
    head_end: str | None = None,
    encoder_end: str | None = None,
    seed: int = 0,
    model: str | None = None,
    trust_code: bool = False,
    device: str | None = None,
) -> dict[str, Any]:
    """Trains fresh attackers on a run's training images, and tests them on held-out ones.

    Args:
        run: The run folder.
        samples: Sizes of the attacker's data to try, in addition to 40. By default up to half the
            training set.
        victims: Held-out images to reconstruct.
        steps: The optimisation steps of each attacker. The decoder that is trained on SSIM takes
            twice as many.
        passive_only: Leave out the active attacker, which needs one more training.
        no_device_only: Leave out the small models that show what the device could do alone.
        head_end: Where to cut a run that was not trained split.
        encoder_end: The second cut.
        seed: Fixes the random choices.
        model: The run's architecture, as MODULE:FUNCTION, if its model was given in Python.
        trust_code: Allow importing the model code that the run names, even though this machine has
            no record of training it.
        device: cpu, cuda or cuda:N. By default a GPU if there is one.

    Returns:
        The strongest attack's `ssim`, beside the mean image's `ssim_floor`; its
        `completion_accuracy` on the labels; `device_only_accuracy`; a row for each attack; and the
        path of the `report`. No privacy guarantee covers these results.

    Raises:
        ValueError: The folder is not a finished run of a suitable kind, or its data has changed.
    """
    check.positive("victims", victims)
    check.positive("steps", steps)
    check.non_negative("seed", seed)
    finished = FinishedRun(run, model=model, device=device, trust_code=trust_code)
    if len(finished.shape) != 3:
        raise ValueError(
            f"inversion needs images, but the run's examples have shape {finished.shape}"
        )
    config, splits = finished.config(CONFIGS[finished.settings.method]), finished.splits()
    method, most = method_of(config), finished.settings.micro_batch_size
    if isinstance(config, SplitModelConfig) and (head_end or encoder_end):
        raise ValueError("the run was trained split: head_end and encoder_end are fixed")
    train, test = finished.classification(splits["train"]), finished.classification(splits["test"])
    sizes, draws = _sizes(samples, len(train)), np.random.default_rng(seed)
    own, test = (
        train[draws.permutation(len(train))[: sizes[-1]]],
        test[draws.permutation(len(test))],
    )

    def cut(task: Classify) -> SplitModel:
        asked = SplitModelConfig(head_end=head_end, encoder_end=encoder_end, device=config.device)
        return deployed(config if isinstance(config, SplitModelConfig) else asked, task)

    with seeded(seed):
        server = _Server(cut(test), own, test, most)
        originals, found = server.invert(sizes, victims, steps)
        thefts = server.steal_labels("passive", sizes, steps)
        if not passive_only:
            again = train.with_model(finished.fresh(config.seed))
            config.batch_size = min(len(again), config.batch_size or 1)
            encoder, trainer = cut(again).encoder, method.trainer(config, again)
            completion.make_greedy(trainer.optimizer, encoder.parameters())
            trainer.fit()
            thefts += _Server(cut(again), own, test, most).steal_labels("active", sizes, steps)
    signed = {key: quality.ssim(images, originals).mean().item() for key, images in found.items()}
    found = {key: quality.oriented(images, originals) for key, images in found.items()}
    scores = {key: quality.ssim(images, originals).mean().item() for key, images in found.items()}
    inversions: list[dict[str, Any]] = [
        {
            "attack": key[0],
            "samples": key[1],
            "ssim": scores[key],
            "signed_ssim": signed[key],
            "psnr": quality.psnr(images, originals).mean().item(),
        }
        for key, images in found.items()
    ]
    few, budget = min(FEW, len(train)), server.split.costs()["device_flops"]
    alone = [] if no_device_only else train_alone(config, train, test, budget)
    results = {
        "ssim": max(scores.values()),
        "ssim_floor": scores[FLOOR, len(own)],
        "psnr": max(row["psnr"] for row in inversions),
        "ssim_40": scores["decoder", few],
        "ssim_published_attacker": signed[PUBLISHED, few],
        "completion_accuracy": max(row["accuracy"] for row in thefts),
        "completion_accuracy_40": max(row["accuracy"] for row in thefts if row["samples"] == few),
        "test_accuracy": test.score(method.outputs(config, test)),
        "device_only_accuracy": max((row["accuracy"] for row in alone), default=None),
        "chance_accuracy": test.y.bincount().max().item() / len(test),
        "head_end": server.split.head_end,
        "encoder_end": server.split.encoder_end,
        "inversion": inversions,
        "completion": thefts,
        "device_only": alone,
    }
    folder = finished.folder.audit("inversion")
    _describe(page := folder.page("Inversion audit"), results, originals, found)
    return folder.write_findings(results, page)


def _describe(
    page: Page, results: dict[str, Any], originals: Tensor, found: dict[tuple[str, int], Tensor]
) -> None:
    page.notice(
        "What the server learned",
        f"The best reconstructions have an SSIM of {results['ssim']:.2f}, where 1 is perfect and "
        f"the mean image gets {results['ssim_floor']:.2f}. It guessed "
        f"{results['completion_accuracy']:.0%} of the labels, against "
        f"{results['chance_accuracy']:.0%} by chance and {results['test_accuracy']:.0%} for the "
        "device itself. Other attacks may do better.",
        good=results["ssim"] < results["ssim_floor"] + 0.1
        and results["completion_accuracy"] < 1.5 * results["chance_accuracy"],
    )
    if (alone := results["device_only_accuracy"]) is not None:
        page.notice(
            "Whether the server is worth having",
            f"The split is right {results['test_accuracy']:.1%} of the time. For as many "
            f"operations, the device alone reaches {alone:.1%}, and sends nothing.",
            good=results["test_accuracy"] > alone,
        )
        page.grid("Models for the device alone", results["device_only"])
    page.table("Results", {k: v for k, v in results.items() if not isinstance(v, list)})
    rows = {"held-out originals": originals} | {
        f"{name}, {size} samples" if size else name: images
        for (name, size), images in found.items()
    }
    page.figure(
        "Reconstructions", plots.gallery({k: v[:SHOWN].cpu().numpy() for k, v in rows.items()})
    )
    page.grid("Inversion attacks", results["inversion"])
    page.grid("Model completion", results["completion"])
