"""Causal language models from Hugging Face."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..runtime import memory
from . import quantized
from .chat_format import ChatFormat
from .pretrained import hf_config, hf_tokenizer, lora_layers, require, to_float32

USUAL_TOKENS = 1024
# Values that a layer keeps for each token's backward pass, in units of the model's width.
KEPT_BY_A_LAYER = 48
CPU_TOKENS = 4096  # more at once are no faster there


@contextlib.contextmanager
def _loading(name: str) -> Iterator[Any]:
    transformers = require("transformers", "hf")
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"cannot load model {name}: {error}") from error


def _config(name: str) -> Any:
    with _loading(name):
        return hf_config(name.removeprefix("hf:"))


def is_causal(name: str) -> bool:
    """Whether the model's config names a causal language model."""
    kinds = _config(name).architectures or ()
    return any(kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in kinds)


def context(config: Any) -> int | None:
    """The most tokens that the model takes, if it has a limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def chat_format(name: str, max_tokens: int | None) -> ChatFormat:
    most = context(config := _config(name))
    if most and max_tokens and max_tokens > most:
        raise ValueError(f"max_tokens is {max_tokens}, but model {name} takes {most} at most")
    with _loading(name):
        tokenizer = hf_tokenizer(name.removeprefix("hf:"))
    max_tokens = max_tokens or min(most or USUAL_TOKENS, USUAL_TOKENS)
    return ChatFormat(tokenizer, max_tokens, config.get_text_config().vocab_size)


def load(
    name: str, lora_rank: int = 0, quantize: str | None = None, device: str = "cpu",
    bfloat16: bool = False,
) -> Any:  # fmt: skip
    """Loads a model on the CPU. A quantized one goes straight to `device`, since its device and its
    precision are fixed as it loads."""
    _config(name)  # which refuses one that names code
    # The hub's kernels would hide a trained layer from the engine.
    options: dict[str, Any] = {} if lora_rank else {"use_kernels": False}
    with _loading(name) as transformers:
        if quantize:
            require("bitsandbytes", "quantize")
            dtype = torch.bfloat16 if bfloat16 else torch.float32
            settings = quantized.nf4_settings(transformers, dtype)
            options |= {"quantization_config": settings, "device_map": {"": device}}
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name.removeprefix("hf:"), use_safetensors=True, trust_remote_code=False, **options
        )
    quantized.keep_trainable(model)
    to_float32(model)
    model.config.dtype = torch.float32  # or the saved weights would be rounded as they are loaded
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):  # a few epochs need none
            layer.p = 0.0
    if not lora_rank:
        return model
    peft, body = require("peft", "hf"), set(model.base_model.modules())
    settings = lora_layers(model, body, lora_rank)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def with_adapter(model: Any, folder: Path) -> Any:
    """Adds the LoRA adapter in `folder`. It is read from safetensors, and never unpickled."""
    if not (folder / "adapter_model.safetensors").is_file():
        raise ValueError(f"{folder} has no adapter_model.safetensors")
    return require("peft", "hf").PeftModel.from_pretrained(model, str(folder))


def tokens_that_fit(model: Any, device: torch.device, holders: int = 1) -> int:
    """How many tokens fit in a micro-batch, if `holders` ranks share the weights."""
    config = model.config.get_text_config()
    room = memory.bytes_for_activations(model, device, holders)
    layers = KEPT_BY_A_LAYER * config.num_hidden_layers * config.hidden_size
    fitting = max(1, room // (4 * (layers + 2 * config.vocab_size)))
    return min(1 << fitting.bit_length() - 1, CPU_TOKENS if device.type == "cpu" else fitting)
