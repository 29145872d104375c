"""Sorts torch functions by what a probe must do about them."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from odeflow.field.signals.reading import find_piece, read_signal
from odeflow.field.tracing.idioms import FROM_DATA


class Kind(Enum):
    PLAIN = auto()
    METADATA = auto()  # It looks at no values, and makes no tensor.
    READ = auto()  # It takes values to Python.
    WRITE = auto()  # It changes its first argument.
    LIKE = auto()  # It takes only the shape or the type from some argument.
    INDEX = auto()
    FROM_DATA = auto()
    NORM = auto()  # It may update running statistics.
    GRADIENT = auto()
    SIGNAL = auto()
    REFUSED = auto()


_NAMES = {
    Kind.METADATA: "shape size dim ndim ndimension numel nelement __len__ dtype device layout requires_grad "
    "is_floating_point is_complex is_contiguous is_leaf is_cuda is_cpu is_sparse is_nested is_meta stride "
    "storage_offset element_size get_device grad_fn is_inference result_type _set_grad_enabled",
    Kind.READ: "item tolist numpy __array__ __bool__ __int__ __index__ __float__ __complex__ __repr__ "
    "__format__ __contains__ __dlpack__ __reduce_ex__ is_nonzero equal allclose data_ptr untyped_storage",
    Kind.LIKE: "to type_as expand_as view_as reshape_as",
    Kind.FROM_DATA: " ".join(FROM_DATA),
    Kind.INDEX: "__getitem__ __setitem__",
    Kind.NORM: "batch_norm instance_norm",
    Kind.GRADIENT: "grad",
    Kind.REFUSED: "backward register_hook retain_grad tensor_split __deepcopy__ apply_ map_ set_ resize_ "
    "data=",
    Kind.PLAIN: "requires_grad_ requires_grad=",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_AUGMENTED = re.compile("__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor)__")


@lru_cache(maxsize=4096)
def kind_of(func: Any) -> tuple[Kind, str]:
    """The function's kind, and its name."""
    name = getattr(func, "__name__", "")
    if func is read_signal or func is find_piece:
        return Kind.SIGNAL, name
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", "")
        if attribute == "grad":  # It is no call of torch.autograd.grad.
            return Kind.PLAIN, attribute
        name = f"{attribute}=" if name == "__set__" else attribute
    elif not (getattr(func, "__module__", None) or "torch").startswith("torch"):
        return Kind.REFUSED, name  # Its own torch calls would go unseen.
    if name in _KINDS:
        return _KINDS[name], name
    base = name.partition(".")[0]
    if _AUGMENTED.fullmatch(name) or (base.endswith("_") and not base.endswith("__")):
        return Kind.WRITE, name
    return Kind.LIKE if name.endswith("_like") or name.startswith("new_") else Kind.PLAIN, name
