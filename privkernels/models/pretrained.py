"""Pretrained models from Hugging Face and timm, optionally with LoRA."""

import copy
import importlib
import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime import torch_internals
from ..runtime.deferred import replace_tensors
from ..runtime.transfer import sent
from . import rotary
from .classifier import PADDING, Classifier, Shape
from .pooling import pool_by_mean

# Hugging Face's kinds that take smaller images without being told.
ANY_SIZE = ("dinov2", "resnet", "regnet", "convnext", "mobilenet")


def require(package: str, extra: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ValueError(
            f"this needs {package} ({error}): pip install 'privkernels[{extra}]'"
        ) from error


def load(
    name: str,
    shape: Shape,
    classes: int,
    lora_rank: int,
    max_tokens: int,
    resolution: int,
    by_mean: bool,
) -> Classifier:
    source, _, model_id = name.partition(":")
    if len(shape) != 3 and (source == "timm" or shape):
        raise ValueError(f"model {name} does not take examples of shape {shape}")
    try:
        if source == "timm":
            classifier = _timm(model_id, classes, resolution)
        elif shape:
            classifier = _hf_image(model_id, classes, resolution)
        else:
            classifier = _hf_text(model_id, classes, max_tokens)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"cannot load model {name}: {error}") from error
    if by_mean and not shape:
        pool_by_mean(classifier.module)
    classifier.frozen_statistics = [
        m for m in classifier.module.modules() if isinstance(m, torch_internals.BatchNorm)
    ]
    if lora_rank:
        _add_lora(classifier, lora_rank, source)
    return classifier


def hf_config(model_id: str) -> Any:
    """A model's folder may be someone else's, so no code that it names is ever run."""
    config = require("transformers", "hf").AutoConfig.from_pretrained(
        model_id, trust_remote_code=False
    )
    parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    if any("/" in str(getattr(part, "_attn_implementation", "")) for part in parts):
        raise ValueError(
            f"the config.json of {model_id} names a kernel on the hub, which is code: delete it"
        )
    return config


def hf_tokenizer(model_id: str) -> Any:
    return require("transformers", "hf").AutoTokenizer.from_pretrained(
        model_id, trust_remote_code=False
    )


def to_float32(module: nn.Module) -> None:
    """Unlike Module.float(), this leaves the casts of a deferred model deferred."""
    replace_tensors(module, lambda t: t.float() if t.is_floating_point() else t)


def _hf_model(kind: str, model_id: str, classes: int) -> Any:
    transformers = require("transformers", "hf")
    transformers.logging.set_verbosity_error()  # a new head is expected, not worth a warning
    transformers.logging.disable_progress_bar()
    hf_config(model_id)
    module = getattr(transformers, kind).from_pretrained(
        model_id,
        num_labels=classes,
        ignore_mismatched_sizes=True,
        use_safetensors=True,
        use_kernels=False,  # the hub's would be downloaded code, and opaque to the engine
        trust_remote_code=False,
    )
    to_float32(module)
    return module


def _reserved_positions(module: nn.Module) -> int:
    """RoBERTa and its like count the positions on from their padding's index."""
    tables = (m for name, m in module.named_modules() if name.endswith(".position_embeddings"))
    index = getattr(next(tables, None), "padding_idx", None)
    return 0 if index is None else index + 1


def _hf_text(model_id: str, classes: int, max_tokens: int) -> Classifier:
    module = _hf_model("AutoModelForSequenceClassification", model_id, classes)
    tokenizer = hf_tokenizer(model_id)
    pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    module.config.pad_token_id = pad
    scaled = rotary.follows_length(module)
    limit = min(max_tokens, tokenizer.model_max_length)
    if not scaled and (positions := getattr(module.config, "max_position_embeddings", 0)) > 0:
        limit = min(limit, positions - _reserved_positions(module))

    def tokenise(texts: Sequence[str]) -> list[list[int]]:
        return [
            row or [pad] for row in tokenizer(texts, truncation=True, max_length=limit)["input_ids"]
        ]

    def call(model: nn.Module, ids: Tensor) -> Tensor:
        real = ids != PADDING
        run = rotary.rows_apart(model, model) if scaled else model
        return run(input_ids=ids.where(real, pad), attention_mask=real.long()).logits

    return Classifier(module, call, tokenise, max_tokens=limit)


def _image_adapter(
    size: Sequence[int], mean: Sequence[float], std: Sequence[float]
) -> Callable[[Tensor], Tensor]:
    """From our scale, where 8-bit pixels span [-2, 2), to the model's size and statistics."""

    def adapt(x: Tensor) -> Tensor:
        x = F.interpolate((x + 2) * (64 / 255), tuple(size), mode="bilinear", antialias=True)
        shift, scale = sent(torch.tensor([mean, std], dtype=x.dtype), x.device)[:, :, None, None]
        return (x[:, :3] - shift) / scale

    return adapt


def _hf_image(model_id: str, classes: int, resolution: int) -> Classifier:
    module = _hf_model("AutoModelForImageClassification", model_id, classes)
    found = require("transformers", "hf").utils.cached_file(model_id, "preprocessor_config.json")
    statistics = json.loads(Path(found).read_text())
    side = getattr(module.config, "image_size", 224)
    patch, options = getattr(module.config, "patch_size", 1), {}
    if resolution and resolution < side and isinstance(patch, int):
        if "interpolate_pos_encoding" in inspect.signature(module.forward).parameters:
            options = {"interpolate_pos_encoding": True}
        if options or module.config.model_type.startswith(ANY_SIZE):
            side = max(1, resolution // patch) * patch
    adapt = _image_adapter((side, side), statistics["image_mean"], statistics["image_std"])
    return Classifier(
        module, lambda model, x: model(pixel_values=adapt(x), **options).logits, resolution=side
    )


def _timm(model_id: str, classes: int, resolution: int) -> Classifier:
    module = require("timm", "timm").create_model(model_id, pretrained=True, num_classes=classes)
    settings = module.pretrained_cfg
    size = settings["input_size"][1:]
    if resolution and resolution < min(size) and not settings.get("fixed_input_size"):
        size = resolution, resolution
    adapt = _image_adapter(size, settings["mean"], settings["std"])
    return Classifier(module, lambda model, x: model(adapt(x)), resolution=size[0])


def lora_layers(module: nn.Module, body: set[nn.Module], rank: int) -> dict[str, Any]:
    """LoraConfig's settings for the body's linear layers, or its convolutions if it has none."""

    def named(*kinds: str) -> list[str]:
        layers = [(name, m) for name, m in module.named_modules() if m in body]
        return [
            name for name, m in layers if type(m).__name__ in kinds and getattr(m, "groups", 1) == 1
        ]

    return {
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": named("Linear", "Linear4bit", "Conv1D") or named("Conv2d"),
        "fan_in_fan_out": bool(named("Conv1D")),
    }


def _add_lora(classifier: Classifier, rank: int, extra: str) -> None:
    """Adapts the body and trains the head."""
    peft, module = require("peft", extra), classifier.module
    parts: Any = module
    body = (
        set(parts.base_model.modules())
        if extra == "hf"
        else set(module.modules()) - set(parts.get_classifier().modules())
    )
    head = [p for m in module.modules() if m not in body for p in m.parameters(recurse=False)]
    config = peft.LoraConfig(**lora_layers(module, body, rank))
    classifier.module = peft.get_peft_model(module, config)
    for parameter in head:
        parameter.requires_grad_(True)
    classifier.plain = lambda adapted: copy.deepcopy(adapted).merge_and_unload()  # type: ignore[operator]
