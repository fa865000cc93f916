"""Per-example gradients of layers, and their norms, from inputs and output gradients.

Only `ghost_sq_norm` is public. The clipping engine reaches the rest through `backend`;
reference.py gives their shapes.
"""

from types import ModuleType

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import define, kernels, pattern
from .reference import ConvGeometry
from .weights import Weights


def backend(tensor: Tensor) -> ModuleType:
    return kernels(__name__, tensor.device)


def _check(inputs: Tensor, grad_outputs: Tensor) -> None:
    check.floats("inputs", inputs, inputs.device, "[B, T, d]")
    check.floats("grad_outputs", grad_outputs, inputs.device, "[B, T, p]")
    if inputs.shape[:2] != grad_outputs.shape[:2]:
        raise ValueError(
            f"inputs {list(inputs.shape)} and grad_outputs {list(grad_outputs.shape)} "
            "must agree in their first two dimensions"
        )


def _run(inputs: Tensor, grad_outputs: Tensor) -> Tensor:
    _check(inputs, grad_outputs)
    dtype = check.compute_dtype(inputs, grad_outputs)
    if not inputs.numel() or not grad_outputs.numel():
        return inputs.new_zeros(inputs.shape[0], dtype=dtype)
    return backend(inputs).ghost_sq_norm(inputs, grad_outputs).to(dtype)


def _fake(inputs: Tensor, grad_outputs: Tensor) -> Tensor:
    _check(inputs, grad_outputs)
    return inputs.new_empty(inputs.shape[0], dtype=check.compute_dtype(inputs, grad_outputs))


_op = define("ghost_sq_norm(Tensor inputs, Tensor grad_outputs) -> Tensor", _run, _fake)


def ghost_sq_norm(inputs: Tensor, grad_outputs: Tensor) -> Tensor:
    """Each example's squared gradient norm for a linear layer's weight, without the gradient.

    Args:
        inputs: The layer's, [B, T, d].
        grad_outputs: The gradient at its output, [B, T, p].

    Returns:
        [B], in float32 unless an input is float64.

    Raises:
        ValueError: A shape or a value is wrong.
        TypeError: A dtype is wrong.
    """
    return _op(check.tensor("inputs", inputs), check.tensor("grad_outputs", grad_outputs))


def exercise(backend: ModuleType, device: torch.device) -> list[Tensor]:
    x, g = pattern(2, 18, 35, device=device), pattern(2, 18, 36, device=device)[..., 1:]
    image, image_grad = x.view(2, 18, 5, 7), g.reshape(2, 18, 5, 7)
    geometry = ConvGeometry((3, 3), (1, 1), (1, 1), (1, 1), 2)
    return [
        backend.ghost_sq_norm(x, g),
        backend.outer_sq_norms([(x.mT, g.mT), (x, g)]),
        *backend.outer_sums([(x.bfloat16(), g.bfloat16())], Weights(x[:, 0, 0], None)),
        backend.outer_grads(x, g),
        *backend.token_sums([g]),
        backend.conv_grads(image, image_grad, geometry),
        backend.conv_sq_norm(image, image_grad, geometry),
        backend.embedding_sq_norm((x[..., 0] * 4 + 2).long(), g),
        backend.layer_norm_grads(x, g, 1e-5, True),
        backend.group_norm_grads(x, g, 3, 1e-5),
    ]
