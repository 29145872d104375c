"""Tells PyTorch's own functions from others, and says how its modules find their members."""

from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
"""Where a module looks for an attribute that it does not have itself, in that order."""

CHILDREN = "_modules"

SLICING = ("__getitem__", "__init__", "__iadd__", "extend", "add_module", "__iter__", "__len__")
"""The methods of a `ModuleList` that make a slice of it and go through that."""

REGISTRATION_HOOKS = torch.nn.modules.module._global_module_registration_hooks
"""Each may replace a module as it is put into another."""

SETTINGS = (torch.is_grad_enabled, torch.get_default_dtype, torch._C._get_tracing_state, torch._C._is_tracing)
"""Functions whose results follow from `settings`."""

_OPERATOR_MODULES = ("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft")


def settings() -> tuple[Any, ...] | None:
    """What a torch call depends on beside its arguments. None under autocast, a mode or the JIT tracer."""
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
        return None
    if torch._C._is_any_autocast_enabled() or torch._C._is_tracing():
        return None
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()


def is_stock(function: Any) -> bool:
    """Whether it is a Python function of PyTorch's own."""
    return type(function) is FunctionType and str(function.__globals__.get("__name__")).startswith("torch.")


def is_module_method(function: Any, name: str) -> bool:
    """Whether it is the method of that name that `nn.Module` comes with."""
    return is_stock(function) and function.__code__.co_qualname == f"Module.{name}"


def is_operation(function: Any) -> bool:
    """Whether it is one of PyTorch's that a torch function mode sees as a single call."""
    kind = type(function)
    if kind is MethodDescriptorType or kind is WrapperDescriptorType:
        return function.__objclass__ is torch._C.TensorBase
    if kind is BuiltinFunctionType:
        is_public = getattr(torch._C._VariableFunctions, function.__name__, None) is function
        return is_public or function.__module__ in _OPERATOR_MODULES
    return is_stock(function) and "handle_torch_function" in function.__code__.co_names
