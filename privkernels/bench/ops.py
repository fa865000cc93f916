"""Each op beside the fastest eager PyTorch that we know for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..runtime import torch_internals


@dataclass
class Case:
    fused: Callable[..., Any]
    eager: Callable[..., Any]
    inputs: tuple[Any, ...]
    bytes: float = 0  # the least traffic and arithmetic that any implementation needs
    flops: float = 0
    backward: bool = False  # to the first input
    seed: Tensor | None = None  # the gradient of a result that is no scalar
    plain: Callable[..., Any] | None = (
        None  # a second rival, simple enough for torch.compile to fuse
    )
    exact: Callable[..., Tensor] | None = None  # in float64, where the rival is less accurate
    gpu_reads: int = 1  # of the inputs: no cache of a GPU holds them between two passes

    def bind(self, function: Callable[..., Any]) -> Callable[[], Any]:
        if self.backward:
            return lambda: torch.autograd.grad(function(*self.inputs), self.inputs[0], self.seed)
        return partial(function, *self.inputs)

    def to(self, device: torch.device, dtype: torch.dtype = torch.float32) -> "Case":
        def moved(tensor: Tensor) -> Tensor:
            own = dtype if tensor.is_floating_point() else tensor.dtype
            return tensor.detach().to(device, own).requires_grad_(tensor.requires_grad)

        inputs = torch_internals.pytree.tree_map_only(Tensor, moved, self.inputs)
        seed = None if self.seed is None else self.seed.to(device)
        return replace(self, inputs=inputs, seed=seed, bytes=self.bytes * dtype.itemsize / 4)


def clip(batch: int, width: int, tensors: int = 1) -> Case:
    def eager(grads: list[Tensor]) -> list[Tensor]:
        norms = [grad.norm(dim=1) for grad in grads]
        norm = norms[0] if tensors == 1 else torch.stack(norms).norm(dim=0)
        factors = norm.reciprocal().clamp(max=1)
        return [(factors @ grad).add_(torch.randn_like(grad[0])) for grad in grads]

    grads = [torch.randn(batch, width) for _ in range(tensors)]
    traffic = 4 * (batch + 1) * width * tensors
    return Case(lambda g: ops.clip_and_noise(g, 1.0, 1.0), eager, (grads,), traffic, gpu_reads=2)


def noise(count: int) -> Case:
    # ChaCha20 takes 61 integer operations a value and Box-Muller about 25 more. A multiply-add
    # counts two towards the arithmetic ceiling, so each of these does as well.
    return Case(
        lambda x: ops.add_noise_(x, 1.0),
        lambda x: x.add_(torch.randn_like(x)),
        (torch.zeros(count),),
        bytes=8 * count,
        flops=86 * count,
    )


def ghost(batch: int, tokens: int, d: int, p: int) -> Case:
    def eager(a: Tensor, g: Tensor) -> Tensor:
        if tokens == 1:
            return (a.norm(dim=(1, 2)) * g.norm(dim=(1, 2))).square()
        if tokens * (d + p) < d * p:
            return (a @ a.mT).mul_(g @ g.mT).sum((1, 2))
        return (g.mT @ a).norm(dim=(1, 2)).square()

    inputs = torch.randn(batch, tokens, d), torch.randn(batch, tokens, p)
    flops = batch * tokens * min((tokens + 1) * (d + p), 2 * d * p)
    return Case(ops.ghost_sq_norm, eager, inputs, 4 * batch * tokens * (d + p), flops)


def _distances(x: Tensor, y: Tensor) -> Tensor:
    return torch.cdist(x.float(), y.float(), compute_mode="donot_use_mm_for_euclid_dist").square()


def _summed_differences(x: Tensor, y: Tensor) -> Tensor:
    return (x[:, None].float() - y).square().sum(2)


def sqdist(n: int, m: int, width: int) -> Case:
    inputs = torch.randn(n, width), torch.randn(m, width)
    work = 4 * (n + m) * width, 3 * n * m * width
    return Case(ops.pairwise_sqdist, _distances, inputs, *work, plain=_summed_differences)


def sqdist_by_products(n: int, m: int, width: int, spread: float = 1.0) -> Case:
    """Beside cdist's default mode, which subtracts a matrix product from squared norms. The rows
    lie `spread` from a common one of size one, as different batches' gradients or models do."""
    centre = torch.randn(width)
    return replace(
        sqdist(n, m, width),
        eager=lambda x, y: torch.cdist(x.float(), y.float()).square(),
        inputs=tuple(centre + spread * torch.randn(rows, width) for rows in (n, m)),
        plain=None,
        exact=lambda x, y: torch.stack([(y.double() - row).square().sum(1) for row in x]),
    )


def count(batches: int, width: int) -> Case:
    def rival(distances: Callable[..., Tensor], y: Tensor, seed: Tensor, others: Tensor) -> Tensor:
        ratios = (distances(y[None], others)[0] - (y - seed).square().sum()) / 2
        return (ratios.abs() <= 1).sum() + 1

    inputs = torch.randn(width), torch.randn(width), torch.randn(batches, width)
    fused = partial(ops.plausible_count, sigma=1.0, gamma=1.0)
    eager, plain = partial(rival, _distances), partial(rival, _summed_differences)
    return Case(fused, eager, inputs, 4 * (batches + 2) * width, plain=plain)


def cka(layers: int, n: int, width: int, kernel: str = "linear") -> Case:
    def centred(x: Tensor) -> Tensor:
        gram = x @ x.T
        if kernel == "rbf":
            distances = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
            gram = (distances / (-2 * distances.median())).exp()
        gram.diagonal().zero_()
        sums = gram.sum(0)
        shifts = (sums - sums.sum() / (2 * (n - 1))) / (n - 2)
        gram.sub_(shifts).sub_(shifts[:, None]).diagonal().zero_()
        return gram.flatten()

    def eager(xs: list[Tensor], ys: list[Tensor]) -> Tensor:
        left, right = (torch.stack([centred(x) for x in side]) for side in (xs, ys))
        return left @ right.T / (left.norm(dim=1)[:, None] * right.norm(dim=1))

    inputs = tuple([torch.randn(n, width) for _ in range(layers)] for _ in range(2))
    values = 2 * layers * n * width
    return Case(partial(ops.cka_matrix, kernel=kernel), eager, inputs, 4 * values, values * (n + 1))


def cka_both_ways(layers: int, n: int, width: int) -> Case:
    case = cka(layers, n, width)
    for layer in case.inputs[0]:
        layer.requires_grad_()
    seed = torch.randn(layers, layers)
    return replace(case, backward=True, seed=seed, bytes=2 * case.bytes, flops=2 * case.flops)


def cmi(batch: int, classes: int, powers: int) -> Case:
    def eager(logits: Tensor, labels: Tensor, grid: Tensor) -> Tensor:
        log_p = (grid[:, None] * logits[:, None]).log_softmax(2)
        p = log_p.exp()
        sizes = p.new_zeros(classes).index_add_(0, labels, p.new_ones(batch))
        divisor = sizes.clamp(min=1)[:, None]
        q = p.new_zeros(classes, powers, classes).index_add_(0, labels, p.detach())
        log_q = q.div_(divisor[..., None]).clamp_(min=1e-30).log_()
        divergences = (p * (log_p - log_q[labels])).sum(2)
        means = p.new_zeros(classes, powers).index_add(0, labels, divergences) / divisor
        return ((25 * means).logsumexp(1) - math.log(powers)) @ sizes / (25 * batch)

    logits = torch.randn(batch, classes, requires_grad=True)
    labels = torch.randint(classes, (batch,))
    inputs = logits, labels, torch.linspace(2 / powers, 2, powers)
    # A sample that is alone in its class takes no work. The others take 14 operations for each
    # probability, since even powers make an exponential one product, and a centroid's log takes 20.
    shared = [size for size in labels.bincount().tolist() if size > 1]
    flops = (14 * sum(shared) + 20 * len(shared)) * classes * powers
    return Case(ops.power_cmi, eager, inputs, flops=flops, backward=True)


def club(batch: int, width: int) -> Case:
    def eager(means: Tensor, x: Tensor) -> Tensor:
        return means.flatten().dot((x - x.mean(0)).flatten()) / batch

    inputs = torch.randn(batch, width, requires_grad=True), torch.randn(batch, width)
    return Case(ops.club_gaussian, eager, inputs, 16 * batch * width, backward=True)


HEADLINE: dict[str, Callable[[], Case]] = {
    "clip 64x2^20": partial(clip, 64, 2**20),
    "clip 1024x2^16": partial(clip, 1024, 2**16),
    "noise 2^24": partial(noise, 2**24),
    "count 64x2^20": partial(count, 64, 2**20),
    "cka 8x8 of 512x4096": partial(cka, 8, 512, 4096),
    "cka 8x8 of 512x4096, both ways": partial(cka_both_ways, 8, 512, 4096),
    "cmi 256x100x50": partial(cmi, 256, 100, 50),
    "cmi 256x1000x50": partial(cmi, 256, 1000, 50),
    "ghost 8x128x384x1536": partial(ghost, 8, 128, 384, 1536),
    "sqdist 64x64x2^16": partial(sqdist, 64, 64, 2**16),
    "club 64x150528": partial(club, 64, 3 * 224 * 224),
    "sqdist, default cdist": partial(sqdist_by_products, 64, 64, 2**16),
    "sqdist, default cdist, near rows": partial(sqdist_by_products, 64, 64, 2**16, 1e-3),
}

AWKWARD: dict[str, Callable[[], Case]] = {
    "clip 3x17": partial(clip, 3, 17),
    "clip 100000x7": partial(clip, 100_000, 7),
    "clip 2048x26010": partial(clip, 2048, 26_010),
    "clip 1x1000003": partial(clip, 1, 1_000_003),
    "clip 32x1001 in 200 tensors": partial(clip, 32, 1001, 200),
    "noise 37": partial(noise, 37),
    "noise 100003": partial(noise, 100_003),
    "count 3x1001": partial(count, 3, 1001),
    "count 50000x9": partial(count, 50_000, 9),
    "count 1x4000037": partial(count, 1, 4_000_037),
    "cka 1x1 of 5x3": partial(cka, 1, 5, 3),
    "cka 2x2 of 1501x7": partial(cka, 2, 1501, 7),
    "cka 1x1 of 33x100003": partial(cka, 1, 33, 100_003),
    "cka rbf 4x4 of 257x513": partial(cka, 4, 257, 513, "rbf"),
    "cmi 7x3x1": partial(cmi, 7, 3, 1),
    "cmi 4096x2x50": partial(cmi, 4096, 2, 50),
    "cmi 2048x101x1": partial(cmi, 2048, 101, 1),
    "club 33x3071": partial(club, 33, 3071),
    "ghost 256x1x600x1024": partial(ghost, 256, 1, 600, 1024),
    "ghost 4096x3x7x5": partial(ghost, 4096, 3, 7, 5),
    "ghost 4x2048x65x33": partial(ghost, 4, 2048, 65, 33),
    "ghost 33x197x191x767": partial(ghost, 33, 197, 191, 767),
    "sqdist 1000x1001x3": partial(sqdist, 1000, 1001, 3),
    "sqdist 1x5x1000003": partial(sqdist, 1, 5, 1_000_003),
}
