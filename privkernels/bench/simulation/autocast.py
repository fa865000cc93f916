"""CUDA's autocast rules, for the operators that common models use."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...runtime import torch_internals
from .memory import NAME, on_device

_LOWERED = """
    linear matmul mm bmm addmm baddbmm mv einsum scaled_dot_product_attention prelu
    conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d.input
"""
_WIDENED = """
    layer_norm group_norm rms_norm softmax.int log_softmax.int logsumexp softplus exp log log1p
    pow.Tensor_Scalar pow.Tensor_Tensor rsqrt reciprocal sum sum.dim_IntList cumsum
    linalg_vector_norm cosine_similarity nll_loss nll_loss2d kl_div mse_loss l1_loss
    binary_cross_entropy_with_logits
"""
_KEY = torch_internals.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
_others: list[torch.library.Library] = []  # a registration ends with its library


def _cast(op: Any, lowers: bool, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(NAME) if lowers else torch.float32

    def cast(tensor: Tensor) -> Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible and on_device(tensor) else tensor

    with (
        torch_internals.no_torch_function(),
        torch_internals.without_dispatch_keys(torch_internals.DispatchKeySet(_KEY)),
    ):
        args, kwargs = torch_internals.pytree.tree_map_only(Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


def register(library: torch.library.Library) -> None:
    _others.append(torch.library.Library("_", "IMPL"))
    _others[0].fallback(torch.library.fallthrough_kernel, _KEY.name)
    for names, lowers in ((_LOWERED, True), (_WIDENED, False)):
        for name in names.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(op, partial(_cast, op, lowers), _KEY.name)
