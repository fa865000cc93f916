"""Finds a network's blocks, and reads what they put out."""

import contextlib
import difflib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class _Reached(Exception):
    pass


def _tensor(output: Any) -> Tensor | None:
    first = output[0] if isinstance(output, tuple | list) and output else output
    return first if isinstance(first, Tensor) and first.is_floating_point() else None


def layer(model: nn.Module, name: str) -> nn.Module:
    layers = dict(model.named_modules())
    if not name or name not in layers:
        names = [known for known in layers if known]
        close = difflib.get_close_matches(name, names, 5) or names[:8]
        raise ValueError(
            f"the model has no layer {name!r}; it has, among others, {', '.join(close)}"
        )
    return layers[name]


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def _watching(
    model: nn.Module, names: Sequence[str], see: Callable[[str, Any], None]
) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for name in names:
            hook = layer(model, name).register_forward_hook(lambda _, __, out, n=name: see(n, out))  # type: ignore[misc]
            hooks.callback(hook.remove)
        yield


def tap(
    model: nn.Module, names: Sequence[str], run: Callable[[], Any], *, stop: bool = False
) -> tuple[list[Tensor], Any]:
    """The named layers' outputs during `run`, and its result. `stop` skips what follows them."""
    found: dict[str, Tensor] = {}

    def see(name: str, output: Any) -> None:
        if (value := _tensor(output)) is None or name in found:
            raise ValueError(f"layer {name} must run once, and return a floating-point tensor")
        found[name] = value.clone()  # the next layer may work in place
        if stop and len(found) == len(set(names)):
            raise _Reached

    result = None
    with _watching(model, list(dict.fromkeys(names)), see), contextlib.suppress(_Reached):
        result = run()
    if missing := [name for name in names if name not in found]:
        raise ValueError(f"layer {missing[0]} did not run")
    return [found[name] for name in names], result


def _weighty(module: nn.Module) -> bool:
    """Whether it has a weight matrix or a kernel, unlike a normalisation or an activation."""
    return any(p.ndim > 1 for p in module.parameters())


def _holds_blocks(module: nn.Module) -> bool:
    """Whether it is a stack of compound layers, or wraps one: a stage, an encoder."""
    return any(
        isinstance(inner, CONTAINERS)
        and any(
            _weighty(part) and sum(map(_weighty, part.modules())) > 2 for part in inner.children()
        )
        for inner in module.modules()
    )


def _units(module: nn.Module, prefix: str = "") -> Iterator[str]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or _holds_blocks(child):
            yield from _units(child, f"{prefix}{name}.")
        elif isinstance(child, nn.Sequential) and not prefix and len(module._modules) <= 3:
            yield from _units(child, f"{name}.")  # as in features, pooling, classifier
        else:
            yield prefix + name


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def find_blocks(model: nn.Module, run: Callable[[], Any]) -> list[str]:
    """The last layer of each block, in the order they run, without the classifying head.

    A block is a residual or transformer block, or a lone convolution or linear layer together with
    the normalisations and activations after it.
    """
    calls: list[tuple[str, Tensor | None]] = []
    names = list(_units(model))
    with (
        _watching(model, names, lambda name, output: calls.append((name, _tensor(output)))),
        evaluating(model),
        torch.no_grad(),
    ):
        result = _tensor(run())
    counts = Counter(name for name, _ in calls)
    blocks: list[tuple[str, torch.Size]] = []
    for name, output in calls:
        if output is None or output.ndim < 2 or counts[name] > 1:
            continue
        if _weighty(layer(model, name)):
            blocks.append((name, output.shape))
        elif blocks and blocks[-1][1] == output.shape and _parent(blocks[-1][0]) == _parent(name):
            blocks[-1] = name, output.shape
    if (
        len(blocks) > 1
        and result is not None
        and blocks[-1][1] == result.shape
        and result.ndim == 2
    ):
        blocks.pop()
    if not blocks:
        raise ValueError("no block was found in the model: name its layers")
    return [name for name, _ in blocks]


def owners(model: nn.Module, names: Sequence[str], run: Callable[[], Any]) -> list[list[Tensor]]:
    """For each named layer, the trainable parameters that its output is the first to depend on."""
    with evaluating(model), torch.enable_grad():
        outputs = tap(model, names, run, stop=True)[0]
    left, owned = [p for p in model.parameters() if p.requires_grad], []
    for output in outputs:
        grads: Sequence[Tensor | None] = [None] * len(left)
        if left and output.requires_grad:
            grads = torch.autograd.grad(output.sum(), left, retain_graph=True, allow_unused=True)
        owned.append([p for p, grad in zip(left, grads, strict=True) if grad is not None])
        left = [p for p, grad in zip(left, grads, strict=True) if grad is None]
    return owned  # type: ignore[return-value]


def as_map(features: Tensor) -> Tensor:
    """[B, C, H, W] from a map with channels first or last, from tokens [B, T, d] or from [B, d]."""
    if features.ndim == 4:
        last = features.shape[1] == features.shape[2] != features.shape[3]
        return features.permute(0, 3, 1, 2) if last else features
    if features.ndim != 3:
        return features.flatten(1)[..., None, None]
    side = int(features.shape[1] ** 0.5)
    if features.shape[1] - side**2 > 2:  # more than class tokens are left over: not a grid
        return features.mT[..., None]
    return features[:, -(side**2) :].mT.unflatten(2, (side, side))


def pooled(features: Tensor, side: int) -> Tensor:
    """[B, d]: means over a grid of at most side × side regions."""
    grid = as_map(features).float()
    return F.adaptive_avg_pool2d(grid, [min(side, size) for size in grid.shape[2:]]).flatten(1)  # type: ignore[arg-type]
