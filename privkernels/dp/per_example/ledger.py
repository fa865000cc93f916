"""Collects one backward pass's terms and turns them into terms of the parameters themselves."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops._dispatch import full_precision
from ..errors import PrivacyError
from .blocks import through_view
from .terms import Dense, Outer, Term, combine


class Source(NamedTuple):
    """A trainable parameter, or a tensor computed from such parameters and no data."""

    tensor: Tensor
    roots: tuple[int, ...]  # indices of those parameters


class Entry(NamedTuple):
    parameter: Tensor
    rows: range | None  # the part of the parameter, if not all of it
    term: Term


Use = tuple[int, range | None, Term]  # a parameter's index, the part of it, and a term by row


class Ledger:
    """Of one call of the model."""

    def __init__(self, parameters: list[Tensor], rows: int) -> None:
        self.parameters, self.rows = parameters, rows
        self.open = False  # torch.autograd.grad may pass through without being recorded
        # Makes a recorded result require grad although its weights were detached.
        self.anchor = torch.empty(0, requires_grad=True)
        self.doubts: list[tuple[Tensor, str]] = []  # refusals, each with the flag that decides it
        self.void = False  # the rows only stand in for an empty batch
        self.eager = False  # its rows' own norms will be needed
        # Where weights are freed after their layer's backward, the context to pull back in at once.
        self.prompt: Callable[[], AbstractContextManager[None]] | None = None
        self._pulled: list[Use] = []
        self._seen: set[tuple[int, ...]] = set()
        self._terms: list[tuple[Source, Term]] = []

    def refuse_unseen_backward(self) -> None:
        """A backward pass from an untracked loss would otherwise train on nothing."""
        ledger = weakref.ref(self)

        def check(_: Tensor | None) -> None:
            if not getattr(ledger(), "open", False):
                raise PrivacyError(
                    "backward() reached the model by a way that could not be checked: from a loss "
                    "that left PyTorch's own operations (through NumPy, say), or from the output "
                    "of an earlier step, which should be detached"
                )

        self.anchor.register_hook(check)

    def add(self, source: Source | None, term: Term) -> None:
        if source is None:
            return
        if self.eager and isinstance(term, Outer) and source.roots not in self._seen:
            term.sq_norms()  # now, while the gradient is in the cache; wasted only if it is shared
        self._seen.add(source.roots)
        if self.prompt:
            with self.prompt(), full_precision():
                self._pulled += self._pull_back(source, term)
        else:
            self._terms.append((source, term))

    def tap(
        self,
        output: Tensor,
        on_grad: Callable[..., None],
        *saved: Tensor | None,
        again: tuple[Tensor, Callable[[Tensor], Tensor]] | None = None,
    ) -> Tensor:
        """`output`, such that backward calls on_grad(its gradient, *saved).

        `again` is an input, and how to compute the output from it with a gradient for the weights.
        A gradient penalty needs that, since the input's gradient depends on the weights too.
        """
        data, function = again if again and again[0].requires_grad else (None, None)
        return _Tap.apply(output, self.anchor, self, on_grad, function, data, *saved)

    def copies(self, source: Source, path: str) -> Tensor:
        """[rows, *shape]: a view of the source for each row, with a gradient of its own."""
        tensor = source.tensor.detach()
        expanded = tensor.expand(self.rows, *tensor.shape)
        return self.tap(expanded, lambda grad: self.add(source, Dense(grad, path)))

    def forget(self) -> None:
        self._terms, self._pulled = [], []

    def uses(self) -> list[Use]:
        """Hands over the terms, as terms of the parameters themselves."""
        while self._terms:
            self._pulled += self._pull_back(*self._terms.pop())
        uses, self._pulled = self._pulled, []
        return uses

    def _pull_back(self, source: Source, term: Term) -> list[Use]:
        tensor, roots = source
        first = self.parameters[roots[0]]
        if tensor is first or _is_cast_of(tensor, first):
            return [(roots[0], None, term)]
        if isinstance(term, Outer) and tensor._base is first and first.ndim == 2:
            for view, oriented in ((tensor, term), (tensor.T, Outer(term.right, term.left))):
                start, rest = divmod(
                    int(view.storage_offset() - first.storage_offset()), first.stride(0)
                )
                if view.stride() == first.stride() and view.shape[1] == first.shape[1] and not rest:
                    rows = range(start, start + len(view)) if len(view) < len(first) else None
                    if _only_views(tensor):
                        return [(roots[0], rows, oriented)]
        viewed = tensor._base is first and _only_views(tensor)
        if viewed and (part := through_view(tensor, first, term)):
            return [(roots[0], *part)]
        grads = _batched_vjp(tensor, [self.parameters[root] for root in roots], term.dense())
        found = zip(roots, grads, strict=True)
        return [
            (root, None, Dense(grad, "pulled back")) for root, grad in found if grad is not None
        ]


def merged(parameters: list[Tensor], uses: list[Use]) -> list[Entry]:
    """Terms whose norms add up: no two cover the same part of a parameter. Empties `uses`."""
    parts: defaultdict[int, defaultdict[range | None, list[Term]]]
    parts = defaultdict(lambda: defaultdict(list))
    for root, rows, term in uses:
        parts[root][rows].append(term)
    uses.clear()
    entries = []
    for root in sorted(parts):
        parameter, regions = parameters[root], parts.pop(root)
        pairs = itertools.combinations(regions, 2)
        if len(regions) > 1 and any(
            not a or not b or (a[0] <= b[-1] and b[0] <= a[-1]) for a, b in pairs
        ):
            whole = [_padded(t, rows, parameter) for rows, ts in regions.items() for t in ts]
            entries.append(Entry(parameter, None, combine(whole)))
        else:
            entries += [Entry(parameter, rows, combine(ts)) for rows, ts in regions.items()]
    return entries


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        _: Tensor,
        ledger: Ledger,
        on_grad: Callable[..., None],
        again: Callable[[Tensor], Tensor] | None,
        *saved: Any,
    ) -> Tensor:
        ctx.ledger, ctx.on_grad, ctx.again = ledger, on_grad, again
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return output.detach()  # not a view in autograd's eyes, so in-place ops may follow

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = [grad, *[None] * (len(ctx.needs_input_grad) - 1)]
        differentiable = ctx.again and torch.is_grad_enabled()  # under create_graph
        if grad is not None and (ctx.ledger.open or differentiable):
            # This may rerun a checkpoint, which the recorder has to see.
            data, *saved = ctx.saved_tensors
            with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
                if differentiable:
                    output = ctx.again(data)
                    seed = grad.to(output.dtype)
                    grads[0], (grads[5],) = (
                        None,
                        torch.autograd.grad(output, data, seed, True, True),
                    )
                else:
                    ctx.on_grad(grad, *[None if t is None else t.detach() for t in saved])
        return tuple(grads)


def _is_cast_of(tensor: Tensor, parameter: Tensor) -> bool:
    node = tensor.grad_fn
    return (
        node is not None
        and node.name() == "ToCopyBackward0"
        and tensor.device == parameter.device
        and getattr(node.next_functions[0][0], "variable", None) is parameter
    )


def _only_views(tensor: Tensor) -> bool:
    """False if a custom Function, which may rescale the gradient, lies on the way."""
    node: Any = tensor.grad_fn
    while node.next_functions and not isinstance(node, torch.autograd.function.BackwardCFunction):
        node = node.next_functions[0][0]
    return not node.next_functions


def _padded(term: Term, rows: range | None, parameter: Tensor) -> Term:
    if rows is None:
        return term
    part = term.dense()
    whole = part.new_zeros(len(part), *parameter.shape)
    whole[:, rows.start : rows.stop] = part
    return Dense(whole)


def _batched_vjp(tensor: Tensor, inputs: list[Tensor], grads: Tensor) -> list[Tensor | None]:
    def vjp(grad: Tensor, batched: bool) -> tuple[Tensor | None, ...]:
        options = {"retain_graph": True, "allow_unused": True, "is_grads_batched": batched}
        return torch.autograd.grad(tensor, inputs, grad.to(tensor.dtype), **options)

    if not tensor.requires_grad:
        raise PrivacyError("a tensor computed from parameters was detached in place after its use")
    try:
        return list(vjp(grads, batched=True))
    except RuntimeError:  # some backward formulas cannot be vectorised; the loop is as exact
        columns: Any = zip(*[vjp(grad, batched=False) for grad in grads], strict=True)
        return [None if column[0] is None else torch.stack(column) for column in columns]
