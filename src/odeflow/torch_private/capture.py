"""TorchDynamo as a tracer whose guards say when a trace is still valid, and the dispatcher's schemas."""

import itertools
import logging
import math
import types
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

VARIANTS = 32
"""Traces kept per `Guarded`. One more drops them all, so Dynamo's recompile limit is never met."""

_COPIES = itertools.count()

Backend = Callable[[torch.fx.GraphModule, Sequence[Any]], Callable[..., Any]]


class Guarded:
    """A private copy of `function`, with its own cache of traces.

    `function` must return None at once unless `torch.compiler.is_dynamo_compiling()`: that is how a call
    that no trace fits is told from one that ran a trace.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._source = function
        self._renew()

    def _renew(self) -> None:
        # Dynamo keeps its cache on the code object, and its record of the sizes that vary under its name.
        code = self._source.__code__.replace(co_name=f"{self._source.__name__}_{next(_COPIES)}")
        self._function = types.FunctionType(code, self._source.__globals__)
        self._traces = 0

    def cached(self, *args: Any) -> Any:
        """Runs the trace whose guards pass, or returns None. Never traces."""
        prior = set_eval_frame(False)
        try:
            return self._function(*args)
        finally:
            set_eval_frame(prior)

    def trace(self, backend: Backend, dynamic: bool, *args: Any) -> Any:
        """Traces the whole call and runs what `backend` makes of it. Raises on a Python side effect.

        With `dynamic`, sizes that have varied between traces become inputs of the graph.
        """
        from torch._dynamo import config

        if self._traces == VARIANTS:
            self._renew()
        self._traces += 1
        settings = {
            "side_effect_replay_policy": "error",
            "recompile_limit": 2 * VARIANTS,
            "suppress_errors": False,
            "specialize_float": True,
            "record_runtime_overhead": False,
            # By default Dynamo takes it on trust that these do not change.
            "skip_nnmodule_hook_guards": False,
            "skip_no_tensor_aliasing_guards_on_parameters": False,
            "skip_tensor_guards_with_matching_dict_tags": False,
        }
        with config.patch(settings), _quiet():
            sizes = None if dynamic else False
            return torch.compile(self._function, backend=backend, fullgraph=True, dynamic=sizes)(*args)


@contextmanager
def _quiet() -> Iterator[None]:
    """A failed trace is reported once, as the reason for a refusal."""
    loggers = [logging.getLogger(name) for name in ("torch._subclasses.fake_tensor", "torch._dynamo")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def calls_subgraphs(graph: torch.fx.GraphModule) -> bool:
    """Whether a graph holds more than plain calls: a custom autograd function, a hook, `cond`..."""
    return any(
        node.op in ("get_attr", "call_module")
        or isinstance(node.target, torch._ops.HigherOrderOperator)
        or node.target in ("register_hook", "retain_grad")
        for node in graph.graph.nodes
    )


def arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument of an ATen call in the order of its schema, with the defaults filled in."""
    rest = operator._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def writes(operator: Any) -> list[int]:
    """The positions of the arguments that an ATen operator writes into."""
    aliases = [argument.alias_info for argument in operator._schema.arguments]
    return [position for position, alias in enumerate(aliases) if alias is not None and alias.is_write]


def decomposition(operator: Any, borrowed: bool) -> Callable[..., Any] | None:
    """PyTorch's own definition of an operator in terms of simpler ones, if it has one.

    Args:
        borrowed: Whether to take one that PyTorch wrote for its compiler, and never differentiates.
    """
    from torch._decomp import decomposition_table

    if operator.namespace == "prims":
        return getattr(operator, "impl_aten", None)
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return operator.decompose
    return decomposition_table.get(operator) if borrowed else None


def storage_of(tensor: Tensor) -> int:
    """A key that a tensor shares with its views."""
    return tensor.untyped_storage()._cdata


def extension_path() -> str:
    """The shared library through which PyTorch's own dependencies, such as OpenMP, can be found."""
    return str(torch._C.__file__)


def output_examples(graph: torch.fx.GraphModule) -> list[Tensor]:
    """Tensors shaped like the outputs of a graph that Dynamo has just traced."""
    examples = [node.meta["example_value"] for node in graph.graph.output_node().args[0]]  # type: ignore[union-attr]
    return [torch.empty(_shape(x), dtype=x.dtype, device=x.device) for x in examples]


def dependent_sizes(graph: torch.fx.GraphModule, inputs: Container[int | None]) -> list[int]:
    """How many entries each tensor had that the traced call computed from the inputs at those places."""
    placeholders = graph.graph.find_nodes(op="placeholder")
    dependent = {node for place, node in enumerate(placeholders) if place in inputs}
    sizes = []
    for node in graph.graph.nodes:
        if dependent.intersection(node.all_input_nodes):
            dependent.add(node)
            example = node.meta.get("example_value")
            if isinstance(example, Tensor) and not example._is_view():
                sizes.append(math.prod(_shape(example)))
    return sizes


def _shape(example: Tensor) -> list[int]:
    return [size if isinstance(size, int) else size.node.hint or 0 for size in example.shape]
