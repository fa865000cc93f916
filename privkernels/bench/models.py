"""Hugging Face models as workloads. They are built from configs, so nothing is downloaded."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from ..dp import PrivacyEngine
from .steps import Workload


@dataclass
class Logits(Workload):
    """A model that returns `.logits`. With `autocast`, its step runs in that type."""

    autocast: torch.dtype | None = None
    suits_opacus = False  # which needs one row of positions for each example, and no bare parameter

    def loss(self, model: nn.Module) -> Tensor:
        with torch.autocast(self.x.device.type, self.autocast, enabled=self.autocast is not None):
            return F.cross_entropy(model(self.x).logits.flatten(0, -2), self.y.flatten())


@dataclass
class LoadedBatches(Logits):
    """The ordinary loop, with its data loader: `x` and `y` are the whole data set, from which a
    private step draws a Poisson batch."""

    batch: int = 1

    def step(self, kind: str) -> Callable[[], None]:
        parts = self._parts()
        parts["data_loader"] = DataLoader(TensorDataset(self.x, self.y), self.batch, shuffle=True)
        model, optimizer, loader = parts.values()
        if kind == "private":
            model, optimizer, loader = PrivacyEngine().make_private(
                **parts, noise_multiplier=1.0, max_grad_norm=1.0
            )
        batches = itertools.chain.from_iterable(itertools.repeat(loader))

        def run() -> None:
            x, y = next(batches)
            Logits(model, x, y, self.autocast).loss(model).backward()
            optimizer.step()
            optimizer.zero_grad()

        return run


def tiny_gpt2_loop() -> LoadedBatches:
    """Its tensors are so small that a step's time is the host's."""
    whole = gpt2(1024, 8, width=16, heads=2, vocabulary=64)
    return LoadedBatches(whole.model, whole.x, whole.y, batch=4)


def gpt2(
    batch: int,
    tokens: int,
    *,
    width: int = 768,
    heads: int = 12,
    vocabulary: int = 50257,
    autocast: torch.dtype | None = torch.bfloat16,
) -> Logits:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=vocabulary, n_positions=tokens, n_embd=width, n_head=heads, n_layer=12,
        bos_token_id=0, eos_token_id=0, use_cache=False,
    )  # fmt: skip
    ids, targets = torch.randint(vocabulary, (2, batch, tokens))
    return Logits(GPT2LMHeadModel(config), ids, targets, autocast)


def vit(
    batch: int,
    *,
    side: int = 224,
    width: int = 768,
    heads: int = 12,
    autocast: torch.dtype | None = torch.bfloat16,
) -> Logits:
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(
        image_size=side, hidden_size=width, intermediate_size=4 * width, num_attention_heads=heads,
        num_hidden_layers=12, num_labels=1000,
    )  # fmt: skip
    images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    return Logits(ViTForImageClassification(config), images, labels, autocast)


def llama(
    batch: int,
    tokens: int,
    *,
    width: int = 2048,
    depth: int = 16,
    vocabulary: int = 128256,
    lora: int = 0,
    checkpointed: bool = False,
    autocast: torch.dtype | None = torch.bfloat16,
) -> Logits:
    """The defaults are Llama 3.2 1B's sizes. `lora` is the rank on attention's four projections."""
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = max(4, width // 64)
    config = LlamaConfig(
        vocab_size=vocabulary, hidden_size=width, intermediate_size=4 * width,
        num_hidden_layers=depth, num_attention_heads=heads, num_key_value_heads=heads // 4,
        max_position_embeddings=tokens, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    model = LlamaForCausalLM(config)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if lora:
        from peft import LoraConfig, get_peft_model

        projections = ["q_proj", "k_proj", "v_proj", "o_proj"]
        adapters = LoraConfig(r=lora, target_modules=projections, init_lora_weights=False)
        model = get_peft_model(model, adapters)
    ids, targets = torch.randint(vocabulary, (2, batch, tokens))
    return Logits(model, ids, targets, autocast)


MODELS: dict[str, Callable[[], Workload]] = {
    "gpt-2, 128 tokens": partial(gpt2, 32, 128),
    "gpt-2, 1024 tokens": partial(gpt2, 8, 1024),
    "vit-b": partial(vit, 64),
    "llama 1b, lora": partial(llama, 8, 512, lora=16),
    "gpt-2, tiny": tiny_gpt2_loop,
    "llama, checkpointed": partial(
        llama, 8, 256, width=256, depth=12, vocabulary=1024, checkpointed=True, autocast=None
    ),
}
