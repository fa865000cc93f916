"""Whole training steps: plain, private, and Opacus's two modes where it is installed."""

import copy
import importlib.util
import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from ..dp import PrivacyEngine
from ..dp.accounting.correlation import Correlation, Plan
from ..models.resnet import wide_resnet
from ..models.vision import SIZES, Captioner, caption_losses
from ..models.vit import Block, ViT


class GPT(nn.Module):
    def __init__(self, vocabulary: int, tokens: int, width: int, depth: int, *, tied: bool) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(tokens, width)
        blocks = [Block(width, causal=True) for _ in range(depth)]
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.words.weight = self.head.weight

    def forward(self, ids: Tensor) -> Tensor:
        # Positions for every row, since Opacus cannot take [T].
        positions = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
        return self.head(self.blocks(self.words(ids) + self.positions(positions)))


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


class EmbeddedViT(nn.Module):
    """ViT with its positions in an Embedding, since Opacus cannot take a bare parameter."""

    def __init__(self) -> None:
        super().__init__()
        vit = ViT((3, 32, 32), 10)
        self.patches, self.blocks, self.head = vit.patches, vit.blocks, vit.head
        self.positions = nn.Embedding.from_pretrained(vit.positions.detach(), freeze=False)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).mT.contiguous()
        ids = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
        return self.head(self.blocks(tokens + self.positions(ids)).mean(1))


@dataclass
class Workload:
    model: nn.Module
    x: Tensor
    y: Tensor
    suits_opacus: ClassVar[bool] = True

    def loss(self, model: nn.Module) -> Tensor:
        return F.cross_entropy(model(self.x).flatten(0, -2), self.y.flatten())

    def _parts(self) -> dict[str, Any]:
        model = copy.deepcopy(self.model)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-3)
        loader = DataLoader(TensorDataset(self.x, self.y), batch_size=len(self.x))
        return {"module": model, "optimizer": optimizer, "data_loader": loader}

    def step(self, kind: str) -> Callable[[], None]:
        """`kind` is one of `kinds()`."""
        parts = self._parts()
        model, optimizer, loss = parts["module"], parts["optimizer"], self.loss
        privacy: dict[str, Any] = {
            "noise_multiplier": 1.0,
            "max_grad_norm": 1.0,
            "poisson_sampling": False,
        }
        if kind == "private":
            model, optimizer, _ = PrivacyEngine().make_private(**parts, **privacy)
        elif kind != "plain":
            import opacus

            warnings.filterwarnings("ignore", "Secure RNG|Full backward hook")
            mode = kind.removeprefix("opacus ")
            model, optimizer, *rest = opacus.PrivacyEngine().make_private(
                **parts, **privacy, grad_sample_mode=mode
            )
            if mode == "ghost":
                loss = partial(self._ghost_loss, rest[0])

        def run() -> None:
            loss(model).backward()
            optimizer.step()
            optimizer.zero_grad()

        return run

    def banded_step(self, bands: int) -> Callable[[], None]:
        """With correlated noise on one bin, or for one band DP-SGD's step on a full batch."""
        parts, plan = self._parts(), Plan(1.0, 1.0, 10**9, Correlation(1, bands, 0.5))
        whole = TensorDataset(torch.arange(len(self.x), device="cpu"))
        parts["data_loader"] = DataLoader(whole, len(whole))
        model, optimizer, loader = PrivacyEngine().make_private(
            **parts,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            _plan=plan if bands > 1 else None,
        )

        def run() -> None:
            for _ in loader:
                self.loss(model).backward()
                optimizer.step()
                optimizer.zero_grad()

        if bands > 1:  # as after the first steps
            optimizer._mechanism.seek(0, tuple(map(str, range(bands - 1))))
        return run

    def _ghost_loss(self, criterion: Any, model: nn.Module) -> Any:
        logits = model(self.x)
        shape = logits.shape if logits.ndim == 3 else None
        return criterion(logits.flatten(0, -2), self.y.flatten(), shape=shape)


class Captions(Workload):
    suits_opacus = False  # which refuses a trained layer that has buffers

    def loss(self, model: nn.Module) -> Tensor:
        return caption_losses(model(self.x, self.y[:, :-1]), self.y[:, 1:]).mean()


def captioner(size: str, batch: int) -> Workload:
    model, side = Captioner(SIZES[size], 30_522, 40), SIZES[size].side
    return Captions(model, torch.randn(batch, 3, side, side), torch.randint(30_522, (batch, 40)))


def kinds() -> list[str]:
    peers = ["opacus hooks", "opacus ghost"] if importlib.util.find_spec("opacus") else []
    return ["plain", "private", *peers]


def mlp() -> Workload:
    pairs = itertools.pairwise([600, 1024, 512, 256, 100])
    layers = [layer for sizes in pairs for layer in (nn.Linear(*sizes), nn.ReLU())]
    return Workload(nn.Sequential(*layers[:-1]), torch.randn(256, 600), torch.randint(100, (256,)))


def images(model: nn.Module) -> Workload:
    return Workload(model, torch.randn(32, 3, 32, 32), torch.randint(10, (32,)))


def gpt(
    batch: int,
    vocabulary: int,
    tokens: int,
    width: int,
    depth: int,
    *,
    tied: bool = False,
    lora: int = 0,
) -> Workload:
    model = GPT(vocabulary, tokens, width, depth, tied=tied)
    if lora:
        model.requires_grad_(False)
        for block in model.blocks:
            if isinstance(block, Block):
                block.qkv, block.mix = LoRA(block.qkv, lora), LoRA(block.mix, lora)  # type: ignore[assignment]
    return Workload(model, *torch.randint(vocabulary, (2, batch, tokens)))


SMALL: dict[str, Callable[[], Workload]] = {
    "mlp": mlp,
    "wrn-16-4": lambda: images(wide_resnet((3, 32, 32), 10, 16, 4)),
    "vit": lambda: images(EmbeddedViT()),
    "gpt": partial(gpt, 8, 8192, 128, 384, 4),
}

LARGE: dict[str, Callable[[], Workload]] = {
    "gpt-2 small": partial(gpt, 8, 50257, 128, 768, 12, tied=True),
    "gpt-2 small, lora": partial(gpt, 8, 50257, 128, 768, 12, tied=True, lora=8),
    "dp-cap tiny": partial(captioner, "tiny", 16),
    "gpt, 2048 tokens": partial(gpt, 2, 8192, 2048, 384, 4),
}
