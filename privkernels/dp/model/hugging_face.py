"""Fits a Hugging Face model to privacy: its loss becomes the mean of each example's own mean, and
whatever else it shares between the rows of a batch is set apart or refused."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...models import quantized, rotary
from ...ops.tokens import IGNORED, example_means, token_losses
from ...runtime import torch_internals
from ..errors import PrivacyError

ROW_ROUTER = "SwitchTransformersTop1Router"  # whose experts have a capacity for each row


class _TokenMeans(TorchFunctionMode):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is not F.cross_entropy or not self._pools_tokens(*args, **kwargs):
            return func(*args, **kwargs) if kwargs else func(*args)
        labels = args[1].reshape(self._rows, -1)
        if kwargs["label_smoothing"]:
            losses = func(*args, **kwargs | {"reduction": "none"}).view_as(labels)
        else:
            losses = token_losses(args[0].unflatten(0, labels.shape), labels)
        return example_means(losses, labels).mean()

    def _pools_tokens(self, logits: Tensor, target: Tensor, **options: Any) -> bool:
        plain = options["reduction"] == "mean" and options["weight"] is None
        flat = (logits.ndim, target.ndim) == (2, 1) and not len(target) % self._rows
        return plain and flat and options["ignore_index"] == IGNORED


def _without_token_means() -> contextlib.AbstractContextManager[object]:
    """For a model's backbone, which gets no labels, and to which a mode would add a fifth."""
    if isinstance(torch_internals.current_function_mode(), _TokenMeans):
        return torch_internals.without_current_function_mode()
    return contextlib.nullcontext()


def _is_a(module: nn.Module, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(module).__mro__)


def _refuse_shared_capacity(module: nn.Module) -> None:
    """No trial need show it, since an expert may fill up on rare batches only."""
    for name, part in module.named_modules():
        limited = "expert_capacity" in vars(part) or vars(part).get("capacity_factor")
        if limited and not _is_a(part, ROW_ROUTER):
            raise PrivacyError(
                f"{name or type(part).__name__} gives its experts a capacity, so one record's "
                "tokens can push another's out of an expert. Use a mixture of experts that drops "
                "no token, such as Mixtral or Qwen's. If your own router's capacity is for each "
                "row, call it something other than expert_capacity or capacity_factor."
            )


def _refuse_unknown_scaling(model: Any) -> None:
    """A model that brings its own code has rotary layers that `models.rotary` cannot find."""
    scaling = getattr(model.config, "rope_scaling", None) or {}
    kind = scaling.get("rope_type") or scaling.get("type")
    if kind in ("dynamic", "longrope", "su") and not rotary.follows_length(model):
        raise PrivacyError(
            f"this model's rotary positions ({kind}) depend on the batch's longest row, in code "
            "that is not transformers' own. Load it without trust_remote_code."
        )


def _refuse_shared_scales(model: Any) -> None:
    """They change a row by as little as rounding does, so no check would be sure to see them."""
    if reason := quantized.shared_scales(model):
        raise PrivacyError(
            f"this model cannot train privately: {reason}. Load it in 4 bits, with "
            "BitsAndBytesConfig(load_in_4bit=True)."
        )


def _refuse_left_padding(kwargs: dict[str, Any]) -> None:
    masks = (kwargs.get(name) for name in ("attention_mask", "decoder_attention_mask"))
    if any(mask is not None and mask.ndim == 2 and (mask.diff() > 0).any() for mask in masks):
        raise PrivacyError(
            "padding on the left uses up this model's expert capacity, by as much as the batch's "
            "longest row asks for. Pad on the right."
        )


def _refuse_balancing(config: Any, outputs: Any) -> None:
    """Its coefficient can be so small that the mixing would pass for rounding."""
    if not isinstance(outputs, dict) or "loss" not in outputs:
        return
    settings = vars(config.get_text_config())
    weighted = (value for name, value in settings.items() if name.endswith("aux_loss_coef"))
    terms = (value for name, value in outputs.items() if name.endswith("aux_loss"))
    if any(weighted) and any(isinstance(term, Tensor) for term in terms):
        raise PrivacyError(
            "the model's loss mixes examples, by a term that balances its experts over the whole "
            "batch. Set model.config.output_router_logits = False."
        )


def _switch_off_trained_kernels(model: Any) -> None:
    """The hub's kernels hide their weights from the engine, which matters unless all are frozen."""
    swapped = (part for part in model.modules() if hasattr(type(part), "kernel_layer_name"))
    if model.use_kernels and any(p.requires_grad for part in swapped for p in part.parameters()):
        model.use_kernels = False


def _with_own_means(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    config: Any = module.config
    if hasattr(config, "relative_attention_num_buckets") and config._attn_implementation == "sdpa":
        # That drops the mask of a batch with no padding, and so changes how the bias is used.
        config._attn_implementation = "eager"
    fills_experts = any(_is_a(part, ROW_ROUTER) for part in module.modules())
    is_backbone = "labels" not in inspect.signature(forward).parameters
    usual = _without_token_means if is_backbone else contextlib.nullcontext

    @functools.wraps(forward, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if fills_experts:
            _refuse_left_padding(kwargs)
        labels: Any = kwargs.get("labels")
        with _TokenMeans(max(1, len(labels))) if getattr(labels, "ndim", 0) == 2 else usual():
            outputs = forward(*args, **kwargs)
        _refuse_balancing(config, outputs)
        return outputs

    return run


def rows_apart(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """For every pass over private rows, with or without gradients: see `models.rotary`."""
    quantized.keep_trainable(module)
    if (apart := rotary.rows_apart(module, forward)) is forward:
        return forward

    @functools.wraps(forward, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return apart(*args, **kwargs)
        except rotary.UnknownLengths as error:
            raise PrivacyError(str(error)) from None

    return run


def fitted(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Only those libraries' models are known to flatten their tokens example by example."""
    _refuse_shared_capacity(module)
    models = [part for part in module.modules() if _is_a(part, "PreTrainedModel")]
    if not models:
        return forward
    for model in models:
        _refuse_unknown_scaling(model)
        _refuse_shared_scales(model)
        if hasattr(type(model), "use_kernels"):
            _switch_off_trained_kernels(model)
    forward = rows_apart(module, forward)
    # A tuned prompt's wrapper is the only part that is trained, and so the only one that is fitted.
    prompted = _is_a(module, "PeftModel") and not any(
        p.requires_grad for p in models[0].parameters()
    )
    return _with_own_means(module, forward) if module is models[0] or prompted else forward
