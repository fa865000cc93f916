"""Takes the randomness out of a replay, so that a row fares alike at any place and length."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...runtime import torch_internals
from ..gradients.plan import Func, name_of
from ..trees import leaves

_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "dropout_", "feature_dropout"}
_DROPOUTS |= {"alpha_dropout", "feature_alpha_dropout"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_UNIFORM = {"rand", "rand_like"}
_NORMAL = {"randn", "randn_like"}
_SAMPLERS = _UNIFORM | _NORMAL | {"bernoulli", "bernoulli_", "uniform_", "normal_"}
_SAMPLERS |= {"randint", "randint_like", "normal", "exponential_"}


def _pattern(like: Tensor) -> Tensor:
    """Spread over (0, 1) along the last dimension, and the same along all others."""
    width = like.shape[-1] if like.ndim > 1 else 1
    values = (0.4 + 0.618034 * torch.arange(width, device=like.device)) % 1
    return values.clamp(0.01, 0.99).expand(like.shape) if like.ndim else values[0]


class DisableRandomness(TorchFunctionMode):
    """With `coins`, a single number stays random, since it may decide for the whole batch."""

    def __init__(self, suspended: Callable[[], bool], *, coins: bool = False) -> None:
        super().__init__()
        self._suspended, self._coins = suspended, coins
        self.met_coin = False

    def __torch_function__(
        self, func: Func, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if self._suspended():
            return func(*args, **kwargs)
        if name in _DROPOUTS:
            args, kwargs = _without_rate(args, kwargs, 1, "p")
        elif name == "scaled_dot_product_attention":
            args, kwargs = _without_rate(args, kwargs, 4, "dropout_p")
        elif name == "multi_head_attention_forward":
            args, kwargs = _without_rate(args, kwargs, 10, "dropout_p")
        elif name in _RECURRENT:
            args = tuple(0.0 if type(value) is float else value for value in args)
        elif name in _SAMPLERS and kwargs.get("generator") is None:  # which may be a public one
            self.met_coin |= (coin := _is_coin(name, args, kwargs))
            if self._coins and coin:
                with (
                    torch_internals.no_torch_function()
                ):  # or a DisableRandomness further out would take it
                    return func(*args, **kwargs)
            return _sample(func, name, args, kwargs)
        return func(*args, **kwargs)


def _is_coin(name: str, args: Any, kwargs: Any) -> bool:
    if name in ("bernoulli", "bernoulli_", "uniform_"):
        with torch_internals.no_torch_function():
            return args[0].numel() == 1
    size = kwargs.get("size", args[-1:] if name == "randint" else args)
    return name in ("rand", "randint") and math.prod(leaves(size)) == 1


def _without_rate(args: Any, kwargs: Any, place: int, name: str) -> tuple[Any, Any]:
    if len(args) > place:
        return (*args[:place], 0.0, *args[place + 1 :]), kwargs
    return args, {**kwargs, name: 0.0}


def _sample(func: Func, name: str, args: Any, kwargs: Any) -> Tensor:
    """The call itself gives the shape and keeps the record. Its values are then replaced."""
    with torch.random.fork_rng([t.device for t in args[:1] if getattr(t, "is_cuda", False)]):
        result = func(*args, **kwargs)
    with torch.no_grad(), torch_internals.no_torch_function():
        uniform, options = _pattern(result), [*args[1:], *kwargs.values()]
        numbers = [value for value in options if isinstance(value, int | float | Tensor)]
        if name.startswith("bernoulli"):
            values = uniform < (numbers[0] if numbers else 0.5 if name[-1] == "_" else args[0])
        elif name.startswith("randint"):
            given = [*args, *(kwargs[key] for key in ("low", "high") if key in kwargs)]
            low, high = [0, *(value for value in given if isinstance(value, int))][-2:]
            values = (low + (high - low) * uniform).floor()
        elif name == "normal":
            mean, std = [*args, *(kwargs[key] for key in ("mean", "std") if key in kwargs), 1][:2]
            values = mean + std * torch.special.ndtri(uniform)
        elif name == "exponential_":
            values = -uniform.log() / (numbers[0] if numbers else 1)
        elif name in ("uniform_", "normal_"):
            first, second = [*numbers, *[0, 1][len(numbers) :]][:2]
            normal = first + second * torch.special.ndtri(uniform)
            values = normal if name == "normal_" else first + (second - first) * uniform
        else:
            values = uniform if name in _UNIFORM else torch.special.ndtri(uniform)
        result.copy_(values)
    return result
