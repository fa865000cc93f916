"""Writing answers, or going on with a text."""

import copy
import functools
import json
import math
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..data.statistics import Statistics
from ..dp import spending
from ..dp.accounting import Accountant
from ..dp.accounting.advice import about_noise, language_lr
from ..dp.accounting.correlation import Plan
from ..dp.packed import PackedModel
from ..models import rotary
from ..models.chat_format import ChatFormat
from ..models.packing import Pack, cut
from ..ops.tokens import IGNORED, example_means, shifted, token_losses
from ..runtime import paths, storage
from ..runtime.ranks import ALONE, Ranks
from ..runtime.snapshot import unchanged
from ..runtime.transfer import sent
from . import padding
from .estimates import Estimate, Survey, summary
from .task import Batch, Scores, Task

MODEL, ADAPTER = "model", "adapter"  # folders of a run


@dataclass
class Language(Task):
    has_fixed_shapes: ClassVar[bool] = False

    model: Any
    format: ChatFormat
    examples: np.ndarray  # each is ids and labels [2, tokens]
    micro_batch_tokens: int
    untrained: Tensor | None = None  # each example's loss before the first step
    packer: PackedModel | None = None  # without one, the rows are padded

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def module(self) -> nn.Module:
        return self.model

    @property
    def packed(self) -> PackedModel | None:
        return None if self.packer is None or self.packer.obstacle() else self.packer

    def fetch(self, batch: Batch) -> list[np.ndarray]:
        return [*self.examples[batch.rows]]

    @functools.cached_property
    def _lengths(self) -> np.ndarray:
        return np.array([example.shape[1] for example in self.examples], np.int64)

    def _widths(self, lengths: np.ndarray) -> np.ndarray:
        """Padded lengths, eight for each doubling, since the privacy engine checks each new shape
        once."""
        grain = 2 ** np.maximum(3, np.log2(lengths).astype(int) - 3)
        return np.minimum(-(-lengths // grain) * grain, self.format.max_tokens)

    def pieces(
        self, rows: np.ndarray, most: int, ranks: Ranks = ALONE, seeds: np.ndarray | None = None
    ) -> list[np.ndarray]:
        return self.unit_pieces(rows, np.ones(len(rows), np.int64), most, ranks)

    def unit_pieces(
        self, rows: np.ndarray, counts: np.ndarray, most: int, ranks: Ranks = ALONE
    ) -> list[np.ndarray]:
        """Each micro-batch has at most `most` rows, and only the tokens that fit. Padded rows are
        grouped by length."""
        if not len(rows):
            return []
        if packed := self.packed:
            sizes = self._lengths[rows].clip(min=packed.tokens // (most + 1) + 1)
            return cut(np.add.reduceat(sizes, counts.cumsum() - counts), packed.tokens, ranks)
        widths, device = self._widths(self._lengths[rows]), self.model.device
        return padding.by_width(widths, counts, most, self.micro_batch_tokens, device, ranks)

    @functools.cached_property
    def _needs_mask(self) -> bool:
        """Only length-dependent rotary layers need a mask. Causal attention does not, since the
        padding comes last."""
        return rotary.follows_length(self.model)

    def _logits(self, ids: Tensor, mask: Tensor) -> Tensor:
        if not self._needs_mask:
            return self.model(input_ids=ids, use_cache=False).logits
        apart = rotary.rows_apart(self.model, self.model)
        return apart(input_ids=ids, attention_mask=mask, use_cache=False).logits

    def check_padding(self) -> None:
        padding.refuse_if_looking_ahead(self.model, self._logits, self.format.max_tokens)

    def row_losses(self, fetched: list[np.ndarray]) -> Tensor:
        """Each example's mean loss over the tokens of its answers."""
        if packed := self.packed:
            return packed.row_losses(Pack.of(fetched, self.model.device))
        widths = self._widths(np.array([example.shape[1] for example in fetched]))
        padded = np.zeros((3, len(fetched), int(widths.max(initial=2))), np.int64)
        padded[1] = IGNORED
        for place, example in enumerate(fetched):
            padded[:2, place, : example.shape[1]] = example
            padded[2, place, : example.shape[1]] = 1
        ids, labels, mask = (sent(torch.from_numpy(part), self.model.device) for part in padded)
        with self.autocast():
            logits = self._logits(ids, mask)
        labels = shifted(labels)
        return example_means(token_losses(logits, labels, consume=True), labels)

    @torch.no_grad()
    def outputs(self, most: int | None = None) -> Tensor:
        """Each example's loss."""
        found = torch.empty(len(self), dtype=torch.float64, device="cpu")
        pieces = self.pieces(np.arange(len(self)), most or self.micro_batch_size)
        # The bar has no count, since that of the held-out records may be secret.
        bar = tqdm(pieces, bar_format="scoring: {l_bar}{bar}|", leave=False, disable=None)
        with unchanged(self.model.eval()) as snapshot:
            for rows in bar:
                found[rows] = self.row_losses(self.fetch(Batch(rows))).cpu().double()
                snapshot.restore_buffers()
        return found

    def headline(self, outputs: Tensor) -> dict[str, float]:
        return {"loss": outputs.mean().item()}

    def merits(self, outputs: Tensor) -> Tensor:
        return 1 - outputs / math.log(self.format.vocabulary)

    def twin(self) -> Self:
        model, packer = copy.deepcopy((self.model, self.packer))
        return replace(self, model=model, packer=packer)

    def named(self, part: str, figures: dict[str, Any]) -> dict[str, Any]:
        return {name.replace("loss", f"{part}_loss"): value for name, value in figures.items()}

    def scores(self, outputs: Tensor, statistics: Statistics, share: float = 1.0) -> Scores:
        values = {"loss": outputs, "untrained_loss": self.untrained}
        losses = {name: each.numpy() for name, each in values.items() if each is not None}
        bound = math.log(self.format.vocabulary) + 1  # a little over a blind guess's loss
        survey, own = Survey(statistics, self.owners), 0.8 * share / len(losses)
        count, most = survey.count(len(self), 0.2 * share), bound if statistics.noised else math.inf
        means = {name: survey.mean(each, bound, count, own) for name, each in losses.items()}
        return summary({name: Estimate(mean, 0, most, bound / 3) for name, mean in means.items()})

    @property
    def _adapted(self) -> bool:
        return hasattr(self.model, "peft_config")

    def advice(self, plan: Plan) -> list[str]:
        text = about_noise(plan, self.size, language_lr(adapters=self._adapted))
        return [text] if text else []

    def published(self) -> nn.Module:
        return copy.deepcopy(self.model).merge_and_unload() if self._adapted else self.model

    @property
    def _quantized(self) -> bool:
        return hasattr(self.model.config, "quantization_config")

    def published_weights(self) -> dict[str, Tensor]:
        """Of a quantized model only the adapter, since merging it in would round most of it
        away."""
        if not self._quantized:
            return super().published_weights()
        return {name: own for name, own in self.model.state_dict().items() if ".lora_" in name}

    def export(self, weights: Path, ledger: Accountant | None) -> None:
        writers = {} if self._quantized else {MODEL: self._write_model}
        writers |= {ADAPTER: self._write_adapter} if self._adapted else {}
        for name, write in writers.items():
            folder = weights.with_name(name)
            if ledger is not None:
                spending.files.announce(folder, ledger)
            try:
                write(folder, weights)
                self.format.tokenizer.save_pretrained(folder)
            except Exception as error:  # safetensors and tokenizers raise no OSError
                raise OSError(
                    f"cannot write {folder}: {error}. Fix the cause, and finish the run with "
                    "--resume"
                ) from error
            _drop_paths(folder)
            if ledger is not None:
                spending.write_record(folder, ledger)

    def _write_model(self, folder: Path, weights: Path) -> None:
        """transformers wants its own config.json beside the weights, so they get a second name."""
        for part in (self.model.config, self.model.generation_config):
            part.save_pretrained(folder)
        (folder / weights.name).unlink(missing_ok=True)
        try:
            os.link(weights, folder / weights.name)
        except OSError:  # a file system without links
            shutil.copyfile(weights, folder / weights.name)

    def _write_adapter(self, folder: Path, weights: Path) -> None:
        self.model.save_pretrained(folder, save_embedding_layers=False)
        shutil.copymode(weights, folder / "adapter_model.safetensors")
        (folder / "README.md").unlink(missing_ok=True)  # a blank card, with the base's path


def _drop_paths(folder: Path) -> None:
    """transformers and peft note in their configs where a model's files were read from."""

    def public(settings: dict[str, Any]) -> dict[str, Any]:
        for name, value in settings.items():
            if isinstance(value, str) and name.endswith(("_path", "_file", "_dir")):
                settings[name] = paths.without_folders(f"hf:{value}").removeprefix("hf:")
        return settings

    for path in folder.glob("*config.json"):
        settings = json.loads(path.read_bytes(), object_hook=public)
        storage.write_atomically(path, json.dumps(settings, indent=2).encode())
