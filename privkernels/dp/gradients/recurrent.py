"""LSTM, GRU and plain recurrent layers, with one ghost term for each weight over all time steps.

Each direction of a layer is one product for its inputs, then a scan. The gradient at the seam
between the two is the gates' gradient at every step, and all the weights' terms follow from it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.layers.weights import cast, wide
from ...runtime import torch_internals
from .call import Call
from .collector import Collector, Weight
from .layout import Layout
from .plan import Func
from .rules import rule
from .terms import Dense, Outer

LAYERS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_CELLS = (torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell)

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class Matrices(NamedTuple):
    """Of one direction of one layer."""

    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None
    w_hr: Tensor | None = None


@dataclass
class Sequences:
    """Those of one call, as [time, sequence, features]."""

    kind: Func
    collector: Collector
    sources: dict[int, Weight]  # among the weights, by id
    tokens: Callable[[Tensor], Tensor]  # to [examples, tokens, features]
    owners: Callable[[], Tensor]  # each sequence's example
    sizes: Tensor | None = None  # how many are still running at each step, if they were packed

    def running(self) -> Tensor:
        """[time, sequence], on the host."""
        assert self.sizes is not None
        return torch.arange(int(self.sizes[0]), device="cpu") < self.sizes[:, None]

    def packed(self, padded: Tensor) -> Tensor:
        return torch_internals.pack_padded_sequence(padded, self.running().sum(0), False)[0]

    def padded(self, packed: Tensor) -> Tensor:
        assert self.sizes is not None
        return torch_internals.pad_packed_sequence(packed, self.sizes, False, 0.0, len(self.sizes))[
            0
        ]

    def reversed(self, x: Tensor) -> Tensor:
        """Each sequence backwards, with its padding still at the end."""
        if self.sizes is None:
            return x.flip(0)
        steps = (self.running().sum(0) - 1 - torch.arange(len(x), device="cpu")[:, None]) % len(x)
        return x.gather(0, steps.to(x.device)[..., None].expand_as(x))


def _step(kind: Func, given: Tensor, fed: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    """From the input's and the state's parts of the gates."""
    if kind is torch.lstm:
        i, f, g, o = (given + fed).chunk(4, -1)
        c = torch.addcmul(f.sigmoid() * state[1], i.sigmoid(), g.tanh())
        return [o.sigmoid() * c.tanh(), c]
    if kind is torch.gru:
        (r, z, n), (fed_r, fed_z, fed_n) = given.chunk(3, -1), fed.chunk(3, -1)
        n = torch.addcmul(n, (r + fed_r).sigmoid(), fed_n).tanh()
        return [torch.addcmul(n, (z + fed_z).sigmoid(), state[0] - n)]
    return [(given + fed).tanh() if kind is torch.rnn_tanh else (given + fed).relu()]


def _stepwise(
    batch: Sequences, gates: Tensor, state: Sequence[Tensor], w: Matrices, linear: Linear = F.linear
) -> list[Tensor]:
    """The outputs, then the final state."""
    width, outputs, ended = gates.shape[1], [], []
    sizes = [width] * len(gates) if batch.sizes is None else batch.sizes.tolist()
    for given, size in zip(gates.unbind(), sizes, strict=True):
        if size < len(state[0]):
            ended.append([part[size:] for part in state])
            state = [part[:size] for part in state]
        given = given if size == width else given[:size]
        state = _step(batch.kind, given, linear(state[0], w.w_hh, w.b_hh), state)
        if w.w_hr is not None:
            state[0] = linear(state[0], w.w_hr, None)
        outputs.append(state[0] if size == width else F.pad(state[0], (0, 0, 0, width - size)))
    if ended:
        state = [torch.cat(parts) for parts in zip(state, *reversed(ended), strict=True)]
    return [torch.stack(outputs), *state]


def _fused(batch: Sequences, gates: Tensor, state: Sequence[Tensor], w: Matrices) -> list[Tensor]:
    """The same in torch's own kernel, which is given the identity as its input's weight."""
    like, size = w.w_hh, gates.shape[2]
    zeros = like.new_zeros(size)
    parts = [torch.eye(size, dtype=like.dtype, device=like.device), like, zeros]
    parts.append(zeros if w.b_hh is None else w.b_hh)
    parts += [] if w.w_hr is None else [w.w_hr]
    # cuDNN wants one buffer, with the matrices before the biases.
    stored = sorted(range(len(parts)), key=lambda i: -parts[i].ndim)
    flat = torch.cat([parts[i].flatten() for i in stored]).split([parts[i].numel() for i in stored])
    weights = [flat[stored.index(i)].view_as(part) for i, part in enumerate(parts)]
    first = [cast(part, like.dtype)[None].contiguous() for part in state]
    options = first if batch.kind is torch.lstm else first[0], weights, True, 1, 0.0, True, False
    gates = cast(gates, like.dtype)
    if batch.sizes is None:
        output, *last = batch.kind(gates, *options, False)
    else:
        output, *last = batch.kind(batch.packed(gates), batch.sizes, *options)
        output = batch.padded(output)
    return [output, *(part[0] for part in last)]


def fuses(gates: Tensor) -> bool:
    """The identity's product costs less than a GPU's launches, and more than a CPU's calls."""
    return len(gates) > 1 and not gates.is_cpu


def _record(
    batch: Sequences, w: Matrices, grad: Tensor, saved: Sequence[Tensor], grads: Sequence[Any]
) -> None:
    """`grad` is the gates' gradient, and `grads` are those of the output and the final state."""
    before, x, *state = (cast(tensor, grad.dtype) for tensor in saved)

    def add(weight: Tensor | None, bias: Tensor | None, left: Tensor, right: Tensor) -> None:
        left = batch.tokens(left)
        if source := batch.sources.get(id(weight)):
            batch.collector.add(source, Outer(left, batch.tokens(right)).cheapest())
        if source := batch.sources.get(id(bias)):
            batch.collector.add(source, Dense(wide(left).sum(1)))

    def gates(part: slice) -> Tensor:
        w_ih, w_hh, b_ih, b_hh = (t if t is None else t.detach()[part].to(x) for t in w[:4])
        return F.linear(x, w_ih, b_ih) + F.linear(before, w_hh, b_hh)  # type: ignore[arg-type]

    add(w.w_ih, w.b_ih, grad, x)
    if batch.kind is torch.gru:  # the reset gate scales what the state adds to the candidate
        size = before.shape[2]
        grad = torch.cat([grad[..., :-size], grad[..., -size:] * gates(slice(size)).sigmoid()], 2)
    add(w.w_hh, w.b_hh, grad, before)
    if id(w.w_hr) in batch.sources:
        i, f, g, o = wide(gates(slice(None))).chunk(4, 2)
        cells = [state[1]]
        for kept, added in zip(f.sigmoid(), i.sigmoid() * g.tanh(), strict=True):
            cells.append(torch.addcmul(added, kept, cells[-1]))
        total = F.pad(grad[1:] @ w.w_hh.detach().to(x), (0, 0, 0, 0, 0, 1))
        if grads[0] is not None:
            running = 1 if batch.sizes is None else batch.running().to(x.device)[..., None]
            total += grads[0] * running
        if grads[1] is not None and batch.sizes is None:
            total[-1] += grads[1]
        elif grads[1] is not None:
            total[batch.running().sum(0) - 1, torch.arange(x.shape[1], device="cpu")] += grads[1]
        add(w.w_hr, None, total, cast(o.sigmoid() * torch.stack(cells[1:]).tanh(), x.dtype))


def _with_copies(batch: Sequences, w: Matrices, x: Tensor, *state: Tensor) -> list[Tensor]:
    """A direction in which each sequence has its example's own weights, for a gradient penalty."""
    owners, dtype = batch.owners().to(x.device), w.w_ih.dtype

    def own(weight: Any) -> Any:
        if source := batch.sources.get(id(weight)):
            return batch.collector.copies(source, "gradient penalty")[owners]
        return weight if weight is None else weight.expand(len(owners), *weight.shape)

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        product = torch.einsum("...nd,npd->...np", x, weight[: x.shape[-2]])
        return product if bias is None else product + bias[: x.shape[-2]]

    w = Matrices(*map(own, w))
    gates = linear(cast(x, dtype), w.w_ih, w.b_ih)
    return _stepwise(batch, gates, [cast(part, dtype) for part in state], w, linear)


class _Scanned(torch.autograd.Function):
    """Passes a scan's results on. Its backward runs before the seam's, and leaves it what it needs.

    The tensors are each step's previous output, the input, the first state, and the results.
    """

    @staticmethod
    def forward(ctx: Any, batch: Sequences, w: Matrices, left: list[Any], *tensors: Tensor) -> Any:
        count = len(tensors) // 2
        ctx.batch, ctx.w, ctx.left = batch, w, left
        ctx.save_for_backward(*tensors[: count + 1])
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in tensors[count + 1 :])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        unused = [None] * len(grads)
        if not torch.is_grad_enabled() or all(grad is None for grad in grads):
            if ctx.batch.collector.open:
                ctx.left[:] = [tensor.detach() for tensor in ctx.saved_tensors], grads
            return None, None, None, None, *unused, *grads
        saved = ctx.saved_tensors  # under create_graph; this may rerun a checkpoint
        with torch_internals.no_torch_function(), torch_internals.no_autocast():
            inputs = [tensor.view_as(tensor) for tensor in saved[1:]]
            pairs = zip(_with_copies(ctx.batch, ctx.w, *inputs), grads, strict=True)
            results, seeds = zip(*[(r, g.to(r)) for r, g in pairs if g is not None], strict=True)
            wanted = [tensor for tensor in inputs if tensor.requires_grad]
            found = iter(torch.autograd.grad(results, wanted, seeds, True, True) if wanted else ())
        return (
            None,
            None,
            None,
            None,
            *(next(found) if t.requires_grad else None for t in inputs),
            *unused,
        )


def _direction(batch: Sequences, x: Tensor, state: Sequence[Tensor], w: Matrices) -> list[Tensor]:
    fixed = Matrices(*(t if t is None else t.detach() for t in w))  # type: ignore[arg-type]
    gates, left = F.linear(x, fixed.w_ih, fixed.b_ih), []  # type: ignore[var-annotated]

    def on_grad(grad: Tensor) -> None:
        _record(batch, w, grad, *left)
        left.clear()

    if any(id(weight) in batch.sources for weight in w):
        gates = batch.collector.tap(gates, on_grad)
    results = (_fused if fuses(gates) else _stepwise)(batch, gates, state, fixed)
    before = torch.cat([state[0].detach()[None], results[0].detach()[:-1]])
    return list(_Scanned.apply(batch, w, left, before, x, *state, *results))


def network(
    batch: Sequences, x: Tensor, hx: Any, params: Sequence[Tensor], has_biases: bool, layers: int,
    dropout: float, train: bool, bidirectional: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Takes and returns what torch.lstm does, with time first."""
    directions, lasts = 1 + bidirectional, []
    count = len(params) // (layers * directions)
    firsts = list(
        zip(*(part.unbind() for part in (hx if batch.kind is torch.lstm else [hx])), strict=True)
    )
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, train) if layer and dropout else x, []
        for backwards in range(directions):
            place = layer * directions + backwards
            own: list[Any] = list(params[place * count : (place + 1) * count])
            w = Matrices(*own) if has_biases else Matrices(own[0], own[1], None, None, *own[2:])
            output, *last = _direction(
                batch, batch.reversed(x) if backwards else x, firsts[place], w
            )
            outputs.append(batch.reversed(output) if backwards else output)
            lasts.append(last)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x, *(torch.stack(parts) for parts in zip(*lasts, strict=True))


def _sequences(
    call: Call, kind: Func, x: Tensor, axis: int, hx: Any, weights: Sequence[Any]
) -> Sequences | None:
    """None unless the examples lie along the input's `axis`, and alike in the state."""
    layout, collector, count = call.layout(x), call.collector, x.shape[axis]
    if not layout or layout.axis != axis or any(map(call.layout, weights)):
        return None
    for part in hx if kind is torch.lstm else [hx]:
        if call.layout(part) != (part.ndim - 2, layout.outer):
            return None
    sources = {id(weight): source for weight in weights if (source := call.source(weight))}
    along = Layout(1, layout.outer)
    tokens = partial(along.tokens, examples=collector.rows)
    return Sequences(kind, collector, sources, tokens, partial(along.owners, count, collector.rows))


@rule(*LAYERS)
def layers(call: Call, x: Tensor, hx: Any, params: Any, *options: Any, **kwargs: Any) -> Any:
    if kwargs or x.ndim != 3:  # packed sequences are routed tokens
        return NotImplemented
    *settings, batch_first = options
    batch = _sequences(call, call.func, x, 0 if batch_first else 1, hx, params)
    if batch is None:
        return NotImplemented
    output, *last = network(batch, x.transpose(0, 1) if batch_first else x, hx, params, *settings)
    return output.transpose(0, 1) if batch_first else output, *last


@rule(*_CELLS)
def cell(call: Call, x: Tensor, hx: Any, *weights: Any, **kwargs: Any) -> Any:
    kind = LAYERS[_CELLS.index(call.func)]
    batch = None if kwargs else _sequences(call, kind, x, 0, hx, weights)
    if batch is None:
        return NotImplemented
    _, *state = _direction(batch, x[None], hx if kind is torch.lstm else [hx], Matrices(*weights))
    return tuple(state) if kind is torch.lstm else state[0]
