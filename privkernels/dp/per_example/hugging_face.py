"""Fits a Hugging Face model to privacy: its loss becomes the mean of each example's own mean."""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ...ops.tokens import IGNORED, example_means, token_losses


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


def fitted(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Only those models are known to flatten their tokens example by example."""
    if not any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
        return forward
    config: Any = module.config
    if hasattr(config, "relative_attention_num_buckets") and config._attn_implementation == "sdpa":
        # That drops the mask of a batch with no padding, and so changes how the bias is used.
        config._attn_implementation = "eager"

    @functools.wraps(forward, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        labels: Any = kwargs.get("labels")
        if is_dynamo_compiling() or getattr(labels, "ndim", 0) != 2:
            return forward(*args, **kwargs)
        with _TokenMeans(max(1, len(labels))):
            return forward(*args, **kwargs)

    return run
