"""Arguments that hold several tensors: a list, a dict, or any other pytree."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from ..runtime.torch_internals import pytree
from . import _checks as check

Tree = Any  # a tensor, a pytree of tensors, or another iterable of them, which counts as a list


def _is_flat(tree: Tree) -> bool:
    return type(tree) is list and all(isinstance(item, Tensor) for item in tree)


def listed(tree: Tree) -> Tree:
    """An iterable that is no pytree, such as `model.parameters()`, as a list."""
    if isinstance(tree, (list, Tensor)) or not isinstance(tree, Iterable):
        return tree
    return list(tree) if pytree.tree_is_leaf(tree) else tree


def _by_path(tree: Tree) -> dict[str, Any]:
    return {pytree.keystr(path): leaf for path, leaf in pytree.tree_leaves_with_path(tree)}


def flatten(name: str, tree: Tree) -> tuple[list[Tensor], Callable[[list[Tensor]], Tree]]:
    """The tensors, and the function that puts others in their places."""
    tree = listed(tree)
    if isinstance(tree, Tensor):  # pytree would take longer than a small op
        return [check.tensor(name, tree)], lambda leaves: leaves[0]
    if _is_flat(tree):
        return [check.tensor(f"{name}[{i}]", leaf) for i, leaf in enumerate(tree)], list
    named, structure = pytree.tree_flatten_with_path(tree)
    leaves = [check.tensor(name + pytree.keystr(path), leaf) for path, leaf in named]
    return leaves, lambda others: pytree.tree_unflatten(others, structure)


def tensors(name: str, tree: Tree) -> list[Tensor]:
    return flatten(name, tree)[0]


def aligned(name: str, tree: Tree, like_name: str, like: Tree) -> Tree:
    """A dict's leaves as a list, in the order of `like`'s. Anything else keeps its own order."""
    if isinstance(tree, Tensor) or _is_flat(tree):
        return tree
    own, wanted = _by_path(listed(tree)), _by_path(like)
    if all(path in own for path in wanted) and len(own) == len(wanted):
        return [own[path] for path in wanted]
    if list(own) in ([""], [f"[{i}]" for i in range(len(own))]):
        return list(own.values())
    odd = next(path for path in (*wanted, *own) if (path in own) != (path in wanted))
    raise ValueError(f"{name} and {like_name} must have the same keys, but only one has {odd}")
