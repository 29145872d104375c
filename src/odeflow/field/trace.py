"""Traces a field into a `PureField`, and again only when something has changed.

Dynamo traces the field and lifts every tensor that it reaches to an input. On each later call its guards
check that the Python values and shapes are as they were, and it hands over the current tensors.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import islice
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from odeflow.field.pure import PureField
from odeflow.problem.errors import BackendError
from odeflow.problem.layout import Layout, shared_rows
from odeflow.problem.problem import Problem
from odeflow.problem.tree import Tree, leaves_like, leaves_of, rebuild
from odeflow.torch_private.capture import Guarded, output_examples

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
    """Leaves a traced call with a `PureField` and its inputs, which is all that the call is made for."""


class _Capture:
    """What Dynamo runs in place of its graph."""

    field: PureField | None = None
    inputs: Sequence[Any] | None = None

    def backend(self, graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        self.graph = graph
        self.outputs = output_examples(graph)
        self.is_dynamic = not all(isinstance(example, Tensor) for example in examples)
        return self.run

    def run(self, *inputs: Any) -> Sequence[Tensor]:
        if self.field is not None:
            raise _Found(self.field, inputs)
        # The first call goes through, to show where the field puts each output.
        self.inputs = inputs
        return self.outputs

    def finish(self, t: Tensor, y: Tree, result: Tree) -> tuple[PureField, Sequence[Any]]:
        """The field and its inputs, from the first call. It lets go of that call's tensors."""
        inputs = self.inputs
        if inputs is None:
            raise BackendError("TorchDynamo is turned off, or the field returns no tensor")
        Layout(y).flat(result, "The field's output")
        varying = [_position(tensor, inputs) for tensor in (t, *leaves_of(y))]
        places = {output: place for place, output in enumerate(self.outputs)}
        order = [places[leaf] for leaf in leaves_like(y, result, "The field's output")]
        self.field = PureField(self.graph, varying, order, shared_rows(leaves_of(y)) or 1, self.is_dynamic)
        del self.inputs, self.outputs
        return self.field, inputs


class _Tracer:
    """Traces one kind of field on one structure of state."""

    def __init__(self) -> None:
        self.guarded = Guarded(_evaluate)
        self.stand_ins: tuple[Any, Any, Tree] = None, None, None
        self.has_traced = False
        self.untraceable: dict[Any, str] = {}

    def find(self, problem: Problem, leaves: Sequence[Tensor]) -> tuple[PureField, Sequence[Any]]:
        """The pure field, and its current inputs."""
        # Stand-ins, since the field may also reach y0 itself, and must not take that for y.
        shapes, t, y = self.stand_ins
        if shapes != [leaf.shape for leaf in leaves]:
            shapes, t, y = self.stand_ins = _stand_ins(problem, leaves)
        try:
            self.guarded.cached(problem.terms.field, t, y, problem.terms.args)
            return self._trace(problem.terms.field, t, y, problem.terms.args)
        except _Found as found:
            return found.args[0], found.args[1]

    def _trace(self, field: Any, t: Tensor, y: Tree, args: Sequence[Any]) -> tuple[PureField, Sequence[Any]]:
        # A trace that fails leaves no guards behind, so it is remembered by the field's outline.
        outline = _outline([field, y, args, torch.is_grad_enabled()], {})
        if outline in self.untraceable:
            raise BackendError(self.untraceable[outline])
        capture = _Capture()
        for dynamic in (True, False):
            try:
                result = self.guarded.trace(capture.backend, dynamic, field, t, y, args)
                break
            except _Found:
                raise
            except Exception as error:
                if not (dynamic and self.has_traced):
                    self.untraceable[outline] = _explain(error)
                    raise BackendError(self.untraceable[outline]) from error
        try:
            found = capture.finish(t, y, result)
        except BaseException:
            self.guarded = Guarded(_evaluate)
            raise
        self.has_traced = True
        return found


def _stand_ins(problem: Problem, leaves: Sequence[Tensor]) -> tuple[list[torch.Size], Tensor, Tree]:
    first = leaves[0]
    shapes = [leaf.shape for leaf in leaves]
    time_shape = (len(first), *[1] * (first.ndim - 1)) if problem.schedule.per_sample else ()
    with torch.inference_mode(False):
        t, *y = (torch.empty(x, dtype=first.dtype, device=first.device) for x in (time_shape, *shapes))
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
        kind = thing.__code__
        names = {} if str(thing.__module__).startswith("torch.") else thing.__globals__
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


def trace(problem: Problem) -> tuple[PureField, Sequence[Any]]:
    """The problem's field as a pure one, and its current inputs. Raises `BackendError` if there is none."""
    field = problem.terms.field
    leaves = leaves_of(problem.y0)
    is_function = isinstance(field, FunctionType | MethodType)
    kind: Any = getattr(field, "__code__", None) if is_function else type(field)
    signature = kind, _structure(problem.y0), leaves[0].dtype, leaves[0].device, problem.schedule.per_sample
    pure, inputs = _tracer(signature).find(problem, leaves)
    time_dtype = problem.schedule.time_dtype
    if time_dtype != leaves[0].dtype and pure.varying[0] is not None:
        raise BackendError(f"the times need a {time_dtype} t, unlike the state. Use a float64 state")
    return pure, inputs
