"""Collects one backward pass's terms and turns them into terms of the parameters themselves."""

import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...ops import layers
from ...ops._dispatch import full_precision
from ...runtime import torch_internals
from ..errors import PrivacyError
from .blocks import through_view
from .penalty import penalty, with_penalties
from .terms import Dense, Outer, Rows, Term, worth_a_call


class Weight(NamedTuple):
    """A trainable parameter, or a tensor computed from such parameters and no data."""

    tensor: Tensor
    roots: tuple[int, ...]  # indices of those parameters


class Entry(NamedTuple):
    parameter: Tensor
    rows: range | None  # the part of the parameter, if not all of it
    term: Term


Use = tuple[int, range | None, Term]  # a parameter's index, the part of it, and a term by row


class Collector:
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
        self.before_term: Callable[[Weight], None] | None = None
        self.stores = False  # each row's gradient itself, and none of the activations behind it
        self.recomputed = 0  # values that layers inside checkpointed blocks took
        self._pulled: list[Use] = []
        self._biases: dict[torch.device, list[tuple[int, Tensor]]] = {}
        self._seen: set[tuple[int, ...]] = set()
        self._terms: list[tuple[Weight, Term]] = []

    def refuse_unseen_backward(self) -> None:
        """A backward pass from an untracked loss would otherwise train on nothing."""
        collector = weakref.ref(self)

        def check(_: Tensor | None) -> None:
            if not getattr(collector(), "open", False):
                raise PrivacyError(
                    "backward() reached the model by a way that could not be checked: from a loss "
                    "that left PyTorch's own operations (through NumPy, say), or from the output "
                    "of an earlier step, which should be detached"
                )

        self.anchor.register_hook(check)

    def add(self, source: Weight | None, term: Term) -> None:
        if source is None:
            return
        tensor, roots = source
        if self.before_term:
            self.before_term(source)
        if self.stores and type(term) is not Dense:
            term = Dense(term.dense())
        elif self.eager and type(term) is Outer and worth_a_call(term.left):
            if roots not in self._seen:
                term.sq_norms()  # now, while it is in the cache; wasted only if it is shared
            self._seen.add(roots)
        if tensor is self.parameters[roots[0]]:
            self._pulled.append((roots[0], None, term))
        elif self.prompt:
            with self.prompt(), full_precision():
                self._pulled += self._pull_back(source, term)
        else:
            self._terms.append((source, term))

    def add_bias(self, source: Weight, grad: Tensor, held: bool) -> None:
        """From its layer's gradient, [B, T, p], which may be `held` for the weight anyway."""
        waits = held and not (self.stores or worth_a_call(grad))
        if grad.shape[1] == 1:
            self.add(source, Dense(grad[:, 0]))
        elif waits and source.tensor is self.parameters[source.roots[0]]:
            self._biases.setdefault(grad.device, []).append((source.roots[0], grad))
        else:
            self.add(source, Dense(layers.backend(grad).token_sums([grad])[0]))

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
        tapped = _Closures(on_grad, function)
        return _tap(output, self.anchor, (self, tapped), data, *saved)

    def tap_call(
        self, output: Tensor, tapped: "Tapped", data: Tensor, saved: Tensor | None
    ) -> Tensor:
        """With no `saved` only a bias is trained, on which the data's gradient does not depend."""
        differentiable = data if saved is not None and data.requires_grad else None
        return _tap(output, self.anchor, (self, tapped), differentiable, saved)

    def copies(self, source: Weight, path: str) -> Tensor:
        """[rows, *shape]: a view of the source for each row, with a gradient of its own."""
        tensor = source.tensor.detach()
        expanded = tensor.expand(self.rows, *tensor.shape)
        return self.tap(expanded, lambda grad: self.add(source, Dense(grad, path)))

    def forget(self) -> None:
        self._terms, self._pulled, self._biases = [], [], {}

    def uses(self) -> list[Use]:
        """Hands over the terms, as terms of the parameters themselves."""
        while self._biases:
            roots, grads = zip(*self._biases.popitem()[1], strict=True)
            sums = layers.backend(grads[0]).token_sums(grads)
            self._pulled += [(root, None, Dense(s)) for root, s in zip(roots, sums, strict=True)]
        while self._terms:
            self._pulled += self._pull_back(*self._terms.pop())
        uses, self._pulled = self._pulled, []
        return uses

    def _pull_back(self, source: Weight, term: Term) -> list[Use]:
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
        if (ids := _looked_up(tensor, first)) is not None:  # as positions are, once for all rows
            values = term.dense().reshape(self.rows, len(ids), -1)
            return [(roots[0], None, Rows(ids.expand(self.rows, -1), values, len(first)))]
        inputs = [self.parameters[root] for root in roots]
        if not tensor.ndim:  # one number, whose gradient every row shares
            found = zip(roots, _batched_vjp(tensor, inputs, tensor.new_ones(1)), strict=True)
            return [
                (r, None, penalty(term.dense(), grad[0])) for r, grad in found if grad is not None
            ]
        found = zip(roots, _batched_vjp(tensor, inputs, term.dense()), strict=True)
        return [
            (root, None, Dense(grad, "pulled back")) for root, grad in found if grad is not None
        ]


def merged(parameters: list[Tensor], uses: list[Use]) -> list[Entry]:
    """Terms whose norms add up: no two cover the same part of a parameter. Empties `uses`."""
    entries = []
    uses.sort(key=itemgetter(0))
    uses.reverse()
    while uses:
        root, rows, term = uses.pop()
        if not uses or uses[-1][0] != root:
            entries.append(Entry(parameters[root], rows, term))
            continue
        regions = {rows: [term]}
        while uses and uses[-1][0] == root:
            _, rows, term = uses.pop()
            regions.setdefault(rows, []).append(term)
        entries += _shared(parameters[root], regions)
    return entries


def _shared(parameter: Tensor, regions: dict[range | None, list[Term]]) -> list[Entry]:
    pairs = itertools.combinations(regions, 2)
    if any(not a or not b or (a[0] <= b[-1] and b[0] <= a[-1]) for a, b in pairs):
        whole = [_padded(term, rows, parameter) for rows, own in regions.items() for term in own]
        regions = {None: whole}
    return [Entry(parameter, rows, with_penalties(own)) for rows, own in regions.items()]


class Tapped(Protocol):
    @property
    def on_grad(self) -> Callable[..., None]:
        """Takes the collector, the output's gradient and the saved tensors."""

    def again(self, collector: Collector, data: Tensor) -> Tensor: ...


class _Closures(NamedTuple):
    take: Callable[..., None]
    compute: Any

    def on_grad(self, _: Collector, *tensors: Tensor | None) -> None:
        self.take(*tensors)

    def again(self, _: Collector, data: Tensor) -> Tensor:
        return self.compute(data)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, _: Tensor, owners: Any, *saved: Any) -> Tensor:
        ctx.owners = owners
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return output.detach()  # not a view in autograd's eyes, so in-place ops may follow

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        collector, tapped = ctx.owners
        needed = ctx.needs_input_grad
        grads = [grad, *[None] * (len(needed) - 1)]
        differentiable = needed[3] and torch.is_grad_enabled()  # under create_graph
        if grad is not None and (collector.open or differentiable):
            # This may rerun a checkpoint, which the recorder has to see.
            data, *saved = ctx.saved_tensors
            with torch_internals.no_torch_function(), torch_internals.no_autocast():
                if differentiable:
                    output = tapped.again(collector, data)
                    seed = grad.to(output.dtype)
                    grads[0] = None
                    (grads[3],) = torch.autograd.grad(output, data, seed, True, True)
                else:
                    detached = [t if t is None else t.detach() for t in saved]
                    tapped.on_grad(collector, grad, *detached)
        return tuple(grads)


# Function.apply's own checks, for torch.func, take as long as the rest.
_tap: Callable[..., Tensor] = super(torch.autograd.Function, _Tap).apply  # type: ignore[misc]


def _is_cast_of(tensor: Tensor, parameter: Tensor) -> bool:
    node = tensor.grad_fn
    return (
        node is not None
        and node.name() == "ToCopyBackward0"
        and tensor.device == parameter.device
        and getattr(node.next_functions[0][0], "variable", None) is parameter
    )


def _looked_up(tensor: Tensor, table: Tensor) -> Tensor | None:
    """The ids, if the tensor is a plain embedding of them. A negative one gets no gradient."""
    node: Any = tensor.grad_fn
    if node is None or node.name() != "EmbeddingBackward0" or node._saved_scale_grad_by_freq:
        return None
    if getattr(node.next_functions[0][0], "variable", None) is not table:
        return None
    ids = node._saved_indices.flatten().long()
    padding = node._saved_padding_idx
    return ids.masked_fill(ids == padding, -1) if 0 <= padding < len(table) else ids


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
    def vjp(grad: Tensor) -> dict[int, Tensor]:
        found = torch.autograd.grad(tensor, inputs, grad, retain_graph=True, allow_unused=True)
        return {place: each for place, each in enumerate(found) if each is not None}

    if not tensor.requires_grad:
        raise PrivacyError(
            "a tensor computed from parameters was detached in place after its use: call "
            "detach() in place of detach_()"
        )
    grads = grads.to(tensor.dtype)
    try:
        # Not is_grads_batched, which loops over the rows for norms, lookups and interpolation.
        stacks = torch.vmap(vjp)(grads)
    except RuntimeError:  # some backward formulas cannot be vectorised; the loop is as exact
        rows = [vjp(grad) for grad in grads]
        stacks = {place: torch.stack([row[place] for row in rows]) for place in rows[0]}
    return [stacks.get(place) for place in range(len(inputs))]
