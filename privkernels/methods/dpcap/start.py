"""The public weights that private training starts from."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ...models.pretrained import require
from ...models.vision import MEAN, STD, quietened
from ...runtime.ranks import ALONE, Ranks
from ...training.captioned import Captioned
from ...training.finished import OpenedRun
from ...training.settings import ModelSettings, resolve
from ...training.setup import Given, prepare
from . import PrivateVisionConfig, SyntheticConfig
from .synthetic import METHOD

Weights = dict[str, Tensor]
HF_NAMES = {
    r"embeddings\.cls_token": "cls_token",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "^layernorm": "norm",
}


def synthetic(config: PrivateVisionConfig, ranks: Ranks) -> Weights:
    """A short pre-training, in memory."""
    textures = f"textures:{16 * config.init_steps}"  # each is seen four times
    recipe = SyntheticConfig(
        model=config.model,
        seed=config.seed,
        device=config.device,
        bfloat16=config.bfloat16,
        workers=config.workers,
        data=textures,
        decoder="dpcap" if config.method == "dpcap" else "vip",
        steps=config.init_steps,
    )
    setup = prepare(METHOD, Captioned(recipe, Given(), holders=ranks if config.shard else ALONE))
    # As one process would, so that the start does not depend on the number of ranks.
    if ranks.first or config.shard:
        METHOD.trainer(setup.config, setup.train).fit()
    weights = setup.train.model.state_dict()
    if not config.shard:
        ranks.copy_first_(list(weights.values()))
    return quietened(weights)


def _timm(name: str) -> tuple[Weights, Any, Any, int]:
    model = require("timm", "timm").create_model(name, pretrained=True, num_classes=0)
    heads = model.blocks[0].attn.num_heads if hasattr(model, "cls_token") else 0
    return model.state_dict(), model.pretrained_cfg["mean"], model.pretrained_cfg["std"], heads


def _hugging_face(name: str) -> tuple[Weights, Any, Any, int]:
    find = require("transformers", "hf").utils.cached_file
    settings, pixels = (
        json.loads(Path(find(name, file)).read_bytes())
        for file in ("config.json", "preprocessor_config.json")
    )
    weights = {}
    for key, value in safetensors.torch.load_file(find(name, "model.safetensors")).items():
        key = key.removeprefix("vit.")
        for pattern, replacement in HF_NAMES.items():
            key = re.sub(pattern, replacement, key)
        if not key.startswith(("classifier.", "pooler.", "decoder.")):
            weights[key] = value
    for key in [key for key in weights if ".query." in key]:
        parts = [weights.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        weights[key.replace("query", "qkv")] = torch.cat(parts)
    return weights, pixels["image_mean"], pixels["image_std"], settings.get("num_attention_heads")


def _pretrained(name: str, model: Any) -> Weights:
    source, _, model_id = name.partition(":")
    try:
        weights, mean, std, heads = (_timm if source == "timm" else _hugging_face)(model_id)
    except (OSError, RuntimeError, KeyError, AttributeError) as error:
        raise ValueError(f"cannot load {name}: {error}") from error
    own = model.encoder.state_dict()
    weights = {k: torch.zeros(v.shape) for k, v in own.items() if "qkv.bias" in k} | weights
    shapes = [{key: value.shape for key, value in part.items()} for part in (own, weights)]
    if shapes[0] != shapes[1] or heads != model.size.encoder.heads:
        size, stack = model.size, model.size.encoder
        raise ValueError(
            f"{name} is not a plain ViT of this encoder's shape: depth {stack.depth}, width "
            f"{stack.width}, {stack.heads} heads, and patches of {size.patch} in {size.side} pixels"
        )
    # The first layer takes up the difference between its pixel statistics and ours.
    ours, theirs = torch.tensor([MEAN, STD]), torch.tensor([mean, std])
    kernel = weights["patch_embed.proj.weight"].float()
    weights["patch_embed.proj.bias"] = weights["patch_embed.proj.bias"] + kernel.sum((2, 3)) @ (
        (ours[0] - theirs[0]) / theirs[1]
    )
    weights["patch_embed.proj.weight"] = kernel * (ours[1] / theirs[1])[:, None, None]
    return {f"encoder.{key}": value for key, value in weights.items()}


def stored(config: PrivateVisionConfig, model: Any) -> Weights:
    """From a run folder or a model hub. What `model` lacks is left out, such as a pixel head."""
    if config.init.startswith(("timm:", "hf:")):
        return _pretrained(config.init, model)
    if not Path(config.init).is_dir():
        raise ValueError(
            f"init must be synthetic, random, a run folder, timm:NAME or hf:NAME, not {config.init}"
        )
    run = OpenedRun(config.init, device="cpu")
    method, earlier = run.settings.method, resolve(ModelSettings, run.settings)
    if (
        method not in ("synthetic", "dpcap", "vip")
        or earlier.model != config.model
        or earlier.encoder
    ):
        raise ValueError(
            f"init must be a synthetic, dpcap or vip run of the model {config.model}, but "
            f"{config.init} is a {method} run of {earlier.encoder or earlier.model}"
        )
    weights = run.folder.read_weights()
    if (earlier.decoder or method) != config.method:
        return {key: value for key, value in weights.items() if key.startswith("encoder.")}
    if earlier.tokenizer and earlier.tokenizer != resolve(ModelSettings, config).tokenizer:
        raise ValueError(f"{config.init} has the tokenizer {earlier.tokenizer}: give the same")
    weights.pop("text_table", None)  # its length follows max_tokens
    return quietened(weights) if method == "synthetic" else weights
