"""States that are tuples, lists or dicts of tensors, taken apart and put together again."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor

from odeflow.problem.errors import InputError

Tree: TypeAlias = Any
"""A tensor, or a tuple, list or dict of trees."""


def leaves_of(tree: Tree) -> list[Any]:
    """Everything in `tree` that is no container, depth first."""
    if isinstance(tree, Tensor):  # The usual case, which a warm solve meets several times.
        return [tree]
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in leaves_of(branch)]
    if isinstance(tree, Mapping):
        return leaves_of(list(tree.values()))
    return [tree]


def rebuild(like: Tree, leaves: Iterable[Any]) -> Tree:
    """The containers of `like` around new leaves."""
    return next(iter(leaves)) if isinstance(like, Tensor) else _rebuild(like, iter(leaves))


def cloned(tree: Tree) -> Tree:
    """A copy, into which a user's function may write."""
    return rebuild(tree, [leaf.clone() for leaf in leaves_of(tree)])


def _rebuild(like: Tree, leaves: Iterator[Any]) -> Tree:
    if isinstance(like, tuple | list):
        branches = [_rebuild(branch, leaves) for branch in like]
        return type(like)(*branches) if hasattr(like, "_fields") else type(like)(branches)
    if isinstance(like, Mapping):
        return {key: _rebuild(branch, leaves) for key, branch in like.items()}
    return next(leaves)


def leaves_like(like: Tree, tree: Tree, what: str) -> list[Any]:
    """What `tree` holds at each leaf of `like`. Dicts match by key; a list may stand for a tuple."""
    if isinstance(like, tuple | list):
        if not isinstance(tree, tuple | list) or len(tree) != len(like):
            raise _mismatch(like, tree, what)
        return [leaf for pair in zip(like, tree, strict=True) for leaf in leaves_like(*pair, what)]
    if isinstance(like, Mapping):
        if not isinstance(tree, Mapping) or tree.keys() != like.keys():
            raise _mismatch(like, tree, what)
        return [leaf for key in like for leaf in leaves_like(like[key], tree[key], what)]
    return [tree]


def _mismatch(like: Tree, tree: Tree, what: str) -> InputError:
    return InputError(
        f"{what} is {_describe(tree)}, but y0 is {_describe(like)}. Give it the same structure as y0."
    )


def _describe(tree: Tree) -> str:
    if isinstance(tree, tuple | list):
        return f"a {type(tree).__name__} of {len(tree)}"
    if isinstance(tree, Mapping):
        return f"a dict with keys {list(tree)}"
    return f"a {type(tree).__name__}"
