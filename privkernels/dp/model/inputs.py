"""Sparse and nested inputs, whose rows the probe cannot pick."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...runtime import torch_internals
from ..errors import PrivacyError
from ..trees import map_leaves, tensors

MOST_VALUES = 2**31  # of a sparse batch, once it is dense


@contextlib.contextmanager
def with_dense_rows(call: Any) -> Iterator[Any]:
    """The call, with its sparse rows made dense. Any other sparse input, as a graph, stays."""
    with torch_internals.no_subclass_dispatch():
        inputs = tensors(call)
        if any(tensor.is_nested for tensor in inputs):
            raise _unsupported(
                "a nested tensor. Pad it in the collate_fn or the loop, and pass a mask or the "
                "lengths, or pass a list with a tensor for each row"
            )
        sparse = {
            id(tensor): tensor.numel()
            for tensor in inputs
            if tensor.layout != torch.strided and (tensor is inputs[0] or hasattr(tensor, "_ref"))
        }
    if not sparse:
        yield call
        return
    if (size := max(sparse.values())) > MOST_VALUES:
        raise _unsupported(
            f"a sparse batch of {size:,} values, over the limit of {MOST_VALUES:,} that it makes "
            "dense. Use BatchMemoryManager, or pass padded indices to an EmbeddingBag"
        )

    def dense(leaf: Any) -> Any:
        return Tensor.to_dense(leaf) if id(leaf) in sparse else leaf

    try:
        yield map_leaves(dense, call)
    except RuntimeError as error:
        raise _unsupported(
            "this sparse batch, which it makes dense. Use operations that take a dense one too, or "
            f"pass padded indices to an EmbeddingBag ({str(error).splitlines()[0][:200]})"
        ) from error


def _unsupported(what: str) -> PrivacyError:
    return PrivacyError(f"a private model cannot take {what}.")
