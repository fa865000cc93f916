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


def _norms(inputs: Tensor, grad_outputs: Tensor, offsets: Tensor | None) -> Tensor:
    rows = "B, T" if offsets is None else "N"
    check.floats("inputs", inputs, inputs.device, f"[{rows}, d]")
    check.floats("grad_outputs", grad_outputs, inputs.device, f"[{rows}, p]")
    if inputs.shape[:-1] != grad_outputs.shape[:-1]:
        raise ValueError(
            f"inputs {list(inputs.shape)} and grad_outputs {list(grad_outputs.shape)} "
            "must agree in all but their last dimension"
        )
    if offsets is not None:
        if offsets.dtype not in check.INTEGERS:
            raise TypeError(f"offsets must be integers, not {offsets.dtype}")
        if offsets.ndim != 1 or offsets.shape[0] == 0:
            raise ValueError(f"offsets must have shape [B + 1], not {list(offsets.shape)}")
        if not offsets.is_cpu and offsets.device != inputs.device:
            raise ValueError(
                f"offsets is on device {offsets.device}, but inputs on {inputs.device}"
            )
        check.has_memory("offsets", offsets)
    count = inputs.shape[0] if offsets is None else offsets.shape[0] - 1
    return inputs.new_empty(count, dtype=check.compute_dtype(inputs, grad_outputs))


def _run(inputs: Tensor, grad_outputs: Tensor, offsets: Tensor | None) -> Tensor:
    out = _norms(inputs, grad_outputs, offsets)
    if offsets is not None:
        offsets = offsets.long().contiguous()
        rising = (offsets[0] == 0) & (offsets[-1] == len(inputs)) & (offsets.diff() >= 0).all()
        check.holds(rising, f"offsets must rise from 0 to {len(inputs)}, the number of rows")
    if not (out.numel() and inputs.numel() and grad_outputs.numel()):
        return out.zero_()
    if offsets is None:
        return backend(inputs).ghost_sq_norm(inputs, grad_outputs).to(out.dtype)
    return out.copy_(backend(inputs).segment_sq_norms(inputs, grad_outputs, offsets))


_op = define(
    "ghost_sq_norm(Tensor inputs, Tensor grad_outputs, Tensor? offsets) -> Tensor", _run, _norms
)


def ghost_sq_norm(inputs: Tensor, grad_outputs: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Each example's squared gradient norm for a linear layer's weight, without the gradient.

    Args:
        inputs: The layer's inputs, [B, T, d], or [N, d] with `offsets`.
        grad_outputs: The gradient at its output, [B, T, p] or [N, p].
        offsets: For examples that lie end to end: [B + 1] integers that rise from 0 to N, like
            flash attention's `cu_seqlens`. Example b is rows offsets[b] to offsets[b + 1].

    Returns:
        [B], in float32 unless an input is float64.

    Raises:
        ValueError: A shape or a value is wrong.
        TypeError: A dtype is wrong.
    """
    if isinstance(offsets, list | tuple):
        offsets = torch.tensor(offsets, device="cpu")
    return _op(
        check.tensor("inputs", inputs),
        check.tensor("grad_outputs", grad_outputs),
        None if offsets is None else check.tensor("offsets", offsets),
    )


def exercise(backend: ModuleType, device: torch.device) -> list[Tensor]:
    x, g = pattern(2, 18, 35, device=device), pattern(2, 18, 36, device=device)[..., 1:]
    image, image_grad = x.view(2, 18, 5, 7), g.reshape(2, 18, 5, 7)
    geometry = ConvGeometry((3, 3), (1, 1), (1, 1), (1, 1), 2)
    return [
        backend.ghost_sq_norm(x, g),
        backend.segment_sq_norms(x[0], g[0], torch.tensor([0, 5, 18], device=device)),
        backend.segment_grads(x[0], g[0], torch.tensor([0, 5, 18], device=device)),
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
