"""What makes an op work under torch.func, whose transforms ignore a registered backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime import torch_internals
from ..runtime.torch_internals import pytree

KEY = "FuncTorchDynamicLayerFrontMode"  # an op's kernel whenever a transform is active


def vmapped() -> bool:
    stack = torch_internals.functorch.get_interpreter_stack() or ()
    return any(layer.key() == torch_internals.functorch.TransformType.Vmap for layer in stack)


def _slice(leaf: Any, dim: int | None, index: int) -> Any:
    if dim is None:
        return leaf
    # An empty batch takes its results' shapes from a slice of zeros.
    return leaf.select(dim, index) if leaf.shape[dim] else leaf.sum(dim, dtype=leaf.dtype)


def kernel(
    op: Any, backward: Callable[..., Any], setup_context: Callable[..., Any] | None
) -> Callable[..., Any]:
    """`op` as an autograd.Function, which sees no tensor inside a list: so its arguments are
    flattened, with the function that restores them last."""
    returns_list = str(op._schema.returns[0].type) == "List[Tensor]"

    def forward(*leaves: Any) -> Any:
        result = op(*leaves[-1](leaves[:-1]))
        return tuple(result) if returns_list else result

    def setup(ctx: Any, leaves: tuple[Any, ...], output: Any) -> None:
        if setup_context:
            setup_context(ctx, leaves[-1](leaves[:-1]), output)

    def flat_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *pytree.tree_leaves(backward(ctx, *grads)), None

    def vmap(info: Any, dims: tuple[int | None, ...], *leaves: Any) -> tuple[Any, int]:
        results = [
            forward(*(_slice(leaf, dim, i) for leaf, dim in zip(leaves, dims, strict=True)))
            for i in range(max(info.batch_size, 1))
        ]
        return pytree.tree_map(lambda *rows: torch.stack(rows)[: info.batch_size], *results), 0

    methods = {"forward": forward, "setup_context": setup, "backward": flat_backward, "vmap": vmap}
    function: Any = type(
        op.overloadpacket.__name__,
        (torch.autograd.Function,),
        {name: staticmethod(method) for name, method in methods.items()},
    )

    def apply(*args: Any) -> Any:
        leaves, structure = pytree.tree_flatten(args)
        result = function.apply(*leaves, structure.unflatten)
        return list(result) if returns_list else result

    return apply
