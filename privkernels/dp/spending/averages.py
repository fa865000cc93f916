"""Finds the averages of a model that were made before its run, and so carry no record of it."""

import re
from collections.abc import Iterator

from torch import nn

from ..randomness.holders import callers_variables

# In the name of a variable or of its class. Any other copy may be meant for a run of its own.
AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|shadow)(?![a-z])|averag|polyak")


def _is_named_so(name: str) -> bool:
    return bool(
        AVERAGE.search(re.sub(r"([a-z])([A-Z])|([A-Z])([A-Z][a-z])", r"\1\3_\2\4", name).lower())
    )


def held_by_callers(model: nn.Module) -> Iterator[nn.Module]:
    """The modules with the model's shapes, in the variables of the user's running functions."""
    own = {*map(id, model.parameters())}
    shapes = [p.shape for p in model.parameters()]
    for name, value in callers_variables():
        attributes = (
            getattr(value, "__dict__", None)
            if _is_named_so(f"{name} {type(value).__name__}")
            else None
        )
        for held in [value, *attributes.values()] if isinstance(attributes, dict) else ():
            if isinstance(held, nn.Module):
                found = [p for p in held.parameters() if id(p) not in own]
                lazy = any(map(nn.parameter.is_lazy, found))
                if not lazy and [p.shape for p in found] == shapes:
                    yield held
