"""Finding and replacing the tensors in arguments and results."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def operands(*values: Any) -> list[Tensor]:
    """The tensors among these values and in their lists: all the nesting that torch calls have."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def _children(tree: Any) -> Mapping[Any, Any] | None:
    if isinstance(tree, Mapping):
        return tree
    if isinstance(tree, (list, tuple)):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def leaves(tree: Any) -> Iterator[Any]:
    children = None if isinstance(tree, Tensor) else _children(tree)
    if children is None:
        yield tree
    else:
        for child in children.values():
            yield from leaves(child)


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_leaves(
    function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    whole = isinstance(tree, Tensor) or (is_leaf and is_leaf(tree))
    children = None if whole else _children(tree)
    if children is None:
        return function(tree)
    mapped = {key: map_leaves(function, child, is_leaf) for key, child in children.items()}
    if all(mapped[key] is child for key, child in children.items()):
        return tree
    if isinstance(tree, (list, tuple)):
        return getattr(type(tree), "_make", type(tree))(list(mapped.values()))
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return mapped
    rebuilt = copy.copy(tree)
    for key, value in mapped.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = value
        else:
            object.__setattr__(rebuilt, key, value)
    return rebuilt


def with_tensors(tree: Any, replacements: list[Tensor]) -> Any:
    """The inverse of `tensors`."""
    remaining = iter(replacements)
    return map_leaves(lambda leaf: next(remaining) if isinstance(leaf, Tensor) else leaf, tree)


def set_class(tensors: list[Any], kind: type) -> None:
    """In place, so that whatever refers to them sees the change."""
    for tensor in tensors:
        tensor.__class__ = kind


def reachable_tensors(tree: Any) -> list[Tensor]:
    """`tensors`, or where there are none, those of the objects in it, such as a distribution."""
    objects = [vars(leaf) for leaf in leaves(tree) if hasattr(leaf, "__dict__")]
    return tensors(tree) or tensors(objects)
