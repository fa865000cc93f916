"""Models whose frozen weights are quantized, as QLoRA's are."""

from typing import Any

from torch import nn

# These quantize the weights alone. The others may scale the activations by the whole batch.
WEIGHTS_ONLY = ("bitsandbytes", "gptq", "awq", "aqlm", "hqq", "eetq")


def nf4_settings(transformers: Any, dtype: Any) -> Any:
    """QLoRA's: 4-bit NormalFloat, with its scales quantized too, and products in `dtype`."""
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def keep_trainable(model: nn.Module) -> None:
    """On some CPUs bitsandbytes repacks a layer's weights at its first call in eval mode, into a
    form that only inference can read."""
    for layer in model.modules():
        if vars(layer).get("support_avx512bf16_for_cpu"):
            vars(layer)["support_avx512bf16_for_cpu"] = False
            layer.state_dict()  # which undoes an earlier repacking


def shared_scales(model: Any) -> str | None:
    """What in a model from transformers may make a row's activations depend on the others'."""
    settings = getattr(model.config, "quantization_config", None)
    settings = settings if isinstance(settings, dict | None) else settings.to_dict()
    method = (settings or {}).get("quant_method")
    if method and method not in WEIGHTS_ONLY:
        return (
            f"its quantization, {getattr(method, 'value', method)}, is not known to keep rows apart"
        )
    states = (vars(layer).get("state") for layer in model.modules())
    if any(getattr(state, "threshold", 0) for state in states):
        return (
            "LLM.int8 picks its outlier columns from the whole batch, unless llm_int8_threshold=0"
        )
    return None
