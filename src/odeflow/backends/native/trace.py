"""From a field and the shapes of its state to a lowered program, again only when something has changed.

Dynamo traces the field and lifts every tensor that it reaches to an input. On each later call its guards
check that the Python values and shapes are as they were, and it hands over the current tensors.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import islice
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from odeflow.backends.native.compiler.lower import Lowered, RowsMix, lower
from odeflow.backends.native.compiler.program import MAX_CELLS, too_large
from odeflow.backends.native.compiler.recording import record
from odeflow.problem.errors import BackendError
from odeflow.problem.layout import Layout, shared_rows
from odeflow.problem.problem import Problem
from odeflow.problem.tree import Tree, leaves_like, leaves_of, rebuild
from odeflow.torch_private.capture import Guarded, calls_subgraphs, dependent_sizes, output_examples

_SIZES = 512
"""How many batch sizes a graph keeps programs for."""

_OUTLINED = 200
"""How many objects the outline of a field looks into."""


def _copied(tree: Tree) -> Tree:
    """Copies make every member an output of the graph, also one that is simply an input."""
    if isinstance(tree, Tensor):
        return tree.clone()
    if isinstance(tree, dict):
        return {key: _copied(branch) for key, branch in tree.items()}
    return [_copied(branch) for branch in tree] if isinstance(tree, tuple | list) else tree


def _evaluate(field: Callable[..., Tree], t: Tensor, y: Tree, args: tuple[Any, ...]) -> Tree:
    return _copied(field(t, y, *args)) if is_dynamo_compiling() else None


class _Found(Exception):
    """Leaves a traced call with a `_Graph` and its inputs, which is all that the call is made for."""


class _Graph:
    """What Dynamo runs in place of its graph.

    Attributes:
        lowered: A program, or the reason why there is none; by the shapes that may vary.
        order: For each leaf of the state, its place among the graph's outputs.
        varying: The places of t and of each leaf among its inputs; None for one that is not used.
    """

    def __init__(self, traced_rows: int) -> None:
        self.traced_rows = traced_rows
        self.lowered: dict[Any, Lowered | str] = {}
        self.order: list[int] | None = None
        self.varying: list[int | None] = []

    def backend(self, module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        self.module, self.outputs = module, output_examples(module)
        self.is_dynamic = not all(isinstance(example, Tensor) for example in examples)
        return self.run

    def run(self, *inputs: Any) -> Sequence[Tensor]:
        if self.order is not None:
            raise _Found(self, inputs)
        # The first call goes through, to show where the field puts each output.
        self.inputs = inputs
        return self.outputs

    def program(self, inputs: Sequence[Any], problem: Problem, leaves: Sequence[Tensor]) -> Lowered:
        # Dynamo does not guard the shape of a leaf that the field ignores.
        key = tuple([getattr(x, "shape", x) for x in ([*leaves, *inputs] if self.is_dynamic else leaves)])
        if key not in self.lowered:
            if len(self.lowered) == _SIZES:
                del self.lowered[next(iter(self.lowered))]
            try:
                self.lowered[key] = self._lower(inputs, problem, leaves)
            except BackendError as error:
                self.lowered[key] = str(error)
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                cause = str(error).partition("\n")[0]
                self.lowered[key] = f"the field could not be compiled ({type(error).__name__}: {cause})"
        if isinstance(lowered := self.lowered[key], str):
            raise BackendError(lowered)
        return lowered

    def _lower(self, inputs: Sequence[Any], problem: Problem, leaves: Sequence[Tensor]) -> Lowered:
        """With a clock per row if the rows are independent; else as one system, if the state is one."""
        if calls_subgraphs(self.module):
            raise BackendError(
                "the field uses a custom autograd function, a hook or cond. Use plain operations"
            )
        tensors = {at: x for at, x in enumerate(inputs) if isinstance(x, Tensor)}
        if any(type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided for x in tensors.values()):
            raise BackendError(
                "the field reads a sparse tensor, or a subclass of Tensor. Use plain dense ones"
            )
        rows = shared_rows(leaves) or 1
        is_one_system = rows == 1 or (not problem.per_sample and all(leaf.ndim <= 1 for leaf in leaves))
        if (problem.per_sample is False or shared_rows(leaves) is None) and max(
            leaf.ndim for leaf in leaves
        ) > 1:
            if shared_rows(leaves) is None:
                raise BackendError("the members of the state differ in their number of rows")
            if rows > 1:
                raise BackendError("per_sample=False asks for one clock, but each row has its own here")
        varying = {at for at in self.varying if at is not None}
        # Recording runs the field and keeps all that it computes. Copies take no cells, hence the margin.
        sizes = [size / self.traced_rows for size in dependent_sizes(self.module, varying)]
        if max(sizes, default=0) > MAX_CELLS or sum(sizes) > 4 * MAX_CELLS:
            raise too_large()
        tape = record(self.module, inputs, varying)
        tape.outputs = [tape.outputs[at] for at in self.order or ()]
        if [tape.values[use.value].shape for use in tape.outputs] != [leaf.shape for leaf in leaves]:
            raise BackendError("the field's output is not shaped like y0")
        active = {at for at, x in tensors.items() if x.requires_grad and torch.is_grad_enabled()}
        for_rows = partial(lower, tape, self.varying[0], self.varying[1:], active, leaves[0].dtype)
        try:
            return for_rows(1 if problem.per_sample is False else rows)
        except RowsMix as mix:
            if is_one_system:
                return for_rows(1)
            cause = mix.operation or "by its shapes"
            raise BackendError(f"the field mixes rows ({cause}), but each has its own clock here") from None


class _Tracer:
    """Traces one kind of field on one structure of state."""

    def __init__(self) -> None:
        self.guarded = Guarded(_evaluate)
        self.stand_ins: tuple[Any, Any, Tree] = None, None, None
        self.has_traced = False
        self.untraceable: dict[Any, str] = {}

    def find(self, problem: Problem, leaves: Sequence[Tensor]) -> tuple[_Graph, Sequence[Any]]:
        """The field's graph, and its current inputs."""
        # Stand-ins, since the field may also reach y0 itself, and must not take that for y.
        shapes, t, y = self.stand_ins
        if shapes != [leaf.shape for leaf in leaves]:
            shapes, t, y = self.stand_ins = _stand_ins(problem, leaves)
        try:
            self.guarded.cached(problem.field, t, y, problem.args)
            return self._trace(problem, t, y)
        except _Found as found:
            return found.args[0], found.args[1]

    def _trace(self, problem: Problem, t: Tensor, y: Tree) -> tuple[_Graph, Sequence[Any]]:
        # A trace that fails leaves no guards behind, so it is remembered by the field's outline.
        outline = _outline([problem.field, y, problem.args, torch.is_grad_enabled()], {})
        if outline in self.untraceable:
            raise BackendError(self.untraceable[outline])
        graph = _Graph(shared_rows(leaves_of(y)) or 1)
        for dynamic in (True, False):
            try:
                result = self.guarded.trace(graph.backend, dynamic, problem.field, t, y, problem.args)
                break
            except _Found:
                raise
            except Exception as error:
                if not (dynamic and self.has_traced):
                    self.untraceable[outline] = _explain(error)
                    raise BackendError(self.untraceable[outline]) from error
        if not hasattr(graph, "inputs"):
            raise BackendError("TorchDynamo is turned off, or the field returns no tensor")
        try:
            Layout(y).flat(result, "The field's output")
            graph.varying = [_position(tensor, graph.inputs) for tensor in (t, *leaves_of(y))]
            places = {output: place for place, output in enumerate(graph.outputs)}
            graph.order = [places[leaf] for leaf in leaves_like(y, result, "The field's output")]
        except BaseException:
            self.guarded = Guarded(_evaluate)
            raise
        inputs, graph.inputs, graph.outputs, self.has_traced = graph.inputs, (), [], True
        return graph, inputs


def _stand_ins(problem: Problem, leaves: Sequence[Tensor]) -> tuple[list[torch.Size], Tensor, Tree]:
    first, shapes = leaves[0], [leaf.shape for leaf in leaves]
    time_shape = (len(first), *[1] * (first.ndim - 1)) if problem.per_sample else ()
    with torch.inference_mode(False):
        t, *y = (
            torch.empty(shape, dtype=first.dtype, device=first.device) for shape in (time_shape, *shapes)
        )
    return shapes, t, rebuild(problem.y0, y)


def _position(tensor: Tensor, tensors: Sequence[Any]) -> int | None:
    return next((position for position, other in enumerate(tensors) if other is tensor), None)


def _explain(error: Exception) -> str:
    text = str(error).strip()
    if "side effects" in text:
        return (
            "the field has a side effect, such as counting its calls. Remove it, and read solution.stats.nfe"
        )
    cause = text.partition("\n")[0]
    if "Data-dependent" in cause:
        return "the field branches on the value of a tensor. Use torch.where"
    return f"TorchDynamo cannot trace the field ({cause}). Make it fit torch.compile(fullgraph=True)"


def _outline(thing: Any, seen: dict[int, Any]) -> Any:
    """The code, types, shapes and switches that make up a field; not its numbers, which may count calls."""
    if thing is None or isinstance(thing, bool | str | type):
        return thing
    if isinstance(thing, Tensor):
        return thing.shape, thing.dtype
    kind: Any = type(thing)
    is_container = isinstance(thing, tuple | list | dict)
    if not (is_container or callable(thing)) or id(thing) in seen or len(seen) > _OUTLINED:
        return kind
    if is_container and not thing:
        return (kind,)
    seen[id(thing)] = thing
    if is_container:
        # A list that the field appends to must not look new each time.
        members = islice(thing.values() if isinstance(thing, dict) else thing, 32)
        return kind, *dict.fromkeys(_outline(member, seen) for member in members)
    if isinstance(thing, FunctionType):
        kind, names = thing.__code__, {} if str(thing.__module__).startswith("torch.") else thing.__globals__
        parts = [*map(_contents, thing.__closure__ or ()), thing.__defaults__, *map(names.get, kind.co_names)]
    elif isinstance(thing, MethodType):
        parts = [thing.__func__, thing.__self__]
    elif isinstance(thing, partial):
        parts = [thing.func, thing.args, thing.keywords]
    else:
        parts = list(getattr(thing, "__dict__", {}).values())
    return kind, *(_outline(part, seen) for part in parts)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


@lru_cache(maxsize=256)
def _tracer(signature: tuple[Any, ...]) -> _Tracer:
    return _Tracer()


def _structure(tree: Tree) -> Any:
    if isinstance(tree, Tensor):
        return tree.shape[1:], tree.ndim
    keys = tuple(tree) if isinstance(tree, dict) else ()
    return type(tree), keys, *map(_structure, tree.values() if keys else tree)


def field_graph(problem: Problem, leaves: Sequence[Tensor]) -> tuple[_Graph, Sequence[Any]]:
    """The field's graph, and its current inputs. Raises `BackendError` with the reason why not."""
    field, first = problem.field, leaves[0]
    is_function = isinstance(field, FunctionType | MethodType)
    kind: Any = getattr(field, "__code__", None) if is_function else type(field)
    signature = kind, _structure(problem.y0), first.dtype, first.device, problem.per_sample
    graph, inputs = _tracer(signature).find(problem, leaves)
    if problem.time_dtype != first.dtype and graph.varying[0] is not None:
        raise BackendError(f"the times need a {problem.time_dtype} t, unlike the state. Use a float64 state")
    return graph, inputs


def trace(problem: Problem, leaves: Sequence[Tensor]) -> tuple[Lowered, Sequence[Tensor]]:
    """The field's program, and the current inputs of its graph. Raises `BackendError` if it has none."""
    graph, inputs = field_graph(problem, leaves)
    return graph.program(inputs, problem, leaves), inputs
