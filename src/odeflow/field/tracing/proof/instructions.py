"""Runs a Python function's bytecode on `Operations`. An instruction without a method here is not proved."""

import sys
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

from odeflow.field.tracing.changes import MISSING
from odeflow.field.tracing.proof.attributes import Super
from odeflow.field.tracing.proof.bytecode import Step, steps_of
from odeflow.field.tracing.proof.operations import Operations
from odeflow.field.tracing.proof.values import demand

_NULL: Any = object()
_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"}
_ARITHMETIC |= {"**": "pow", "@": "matmul", "&": "and", "|": "or", "^": "xor"}
_COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
_FUNCTION_PARTS = {8: "closure", 4: "annotations", 2: "kwdefaults", 1: "defaults"}


class Frame:
    """One call of a function, whose arguments are the first `variables`."""

    def __init__(self, run: Operations, function: FunctionType, variables: dict[str, Any]) -> None:
        self._run = run
        self._function = function
        self._variables = variables
        self._steps = steps_of(function.__code__)
        self._next = 0
        self._stack: list[Any] = []
        self._keywords: tuple[str, ...] = ()

    def result(self) -> Any:
        step = self._advance()
        demand(step.name != "YIELD_VALUE")
        return step.value if step.name == "RETURN_CONST" else self._stack.pop()

    def yields(self) -> Iterator[Any]:
        while self._advance().name == "YIELD_VALUE":
            yield self._stack.pop()
            self._stack.append(None)

    def _advance(self) -> Step:
        """Up to a step that hands a value to the caller."""
        while True:
            self._run.step()
            step = self._steps[self._next]
            self._next += 1
            if step.name in ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE"):
                return step
            method = getattr(self, f"_do_{step.name.lower()}", None)
            demand(method)
            method(step)  # type: ignore[misc]

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _push(self, *things: Any) -> None:
        self._stack += things

    # The stack.

    def _do_nop(self, step: Step) -> None:
        pass

    def _do_pop_top(self, step: Step) -> None:
        self._stack.pop()

    def _do_push_null(self, step: Step) -> None:
        self._push(_NULL)

    def _do_copy(self, step: Step) -> None:
        self._push(self._stack[-step.argument])

    def _do_swap(self, step: Step) -> None:
        top = self._stack[-1]
        self._stack[-1] = self._stack[-step.argument]
        self._stack[-step.argument] = top

    def _do_load_const(self, step: Step) -> None:
        self._push(step.value)

    # Variables.

    def _load(self, name: str) -> None:
        demand(self._variables[name] is not _NULL)
        self._push(self._variables[name])

    def _store(self, name: str) -> None:
        self._variables[name] = self._stack.pop()

    def _do_load_fast(self, step: Step) -> None:
        self._load(step.value)

    def _do_store_fast(self, step: Step) -> None:
        self._store(step.value)

    def _do_delete_fast(self, step: Step) -> None:
        del self._variables[step.value]

    def _do_load_fast_and_clear(self, step: Step) -> None:
        self._push(self._variables.pop(step.value, _NULL))

    def _do_load_fast_load_fast(self, step: Step) -> None:
        self._load(step.value[0])
        self._load(step.value[1])

    def _do_store_fast_load_fast(self, step: Step) -> None:
        self._store(step.value[0])
        self._load(step.value[1])

    def _do_store_fast_store_fast(self, step: Step) -> None:
        self._store(step.value[0])
        self._store(step.value[1])

    def _do_make_cell(self, step: Step) -> None:
        value = self._variables.get(step.value, _NULL)
        self._variables[step.value] = CellType() if value is _NULL else CellType(value)

    def _do_load_deref(self, step: Step) -> None:
        self._push(self._contents(step.value))

    def _contents(self, name: str) -> Any:
        return self._run.guards.part(self._variables[name], "cell_contents")

    def _do_store_deref(self, step: Step) -> None:
        cell = self._variables[step.value]
        demand(not self._run.guards.is_outside(cell))
        cell.cell_contents = self._stack.pop()

    def _do_load_global(self, step: Step) -> None:
        found = self._global("__globals__", step.value)
        found = self._global("__builtins__", step.value) if found is MISSING else found
        demand(found is not MISSING)
        self._push(*[_NULL] * (step.argument & 1), found)

    def _global(self, place: str, name: str) -> Any:
        guards = self._run.guards
        namespace = guards.part(self._function, place)
        demand(type(namespace) is dict and guards.is_outside(namespace))
        return guards.entry(namespace, name)

    # Attributes and items.

    def _do_load_attr(self, step: Step) -> None:
        self._push(self._run.attributes.get(self._stack.pop(), step.value))

    def _do_load_method(self, step: Step) -> None:
        self._do_load_attr(step)
        self._push(_NULL)

    def _do_load_super_attr(self, step: Step) -> None:
        function, kind, thing = self._pop(3)
        demand(function is super)
        self._push(self._run.attributes.get(Super(kind, thing), step.value), *[_NULL] * (step.argument & 1))

    def _do_count(self, step: Step) -> None:
        self._run.attributes.count(self._stack.pop(), *step.value)

    def _do_binary_subscr(self, step: Step) -> None:
        self._push(self._run.item(*self._pop(2)))

    def _do_store_subscr(self, step: Step) -> None:
        value, thing, key = self._pop(3)
        self._run.set_item(thing, key, value)

    def _do_binary_slice(self, step: Step) -> None:
        self._push(slice(*self._pop(2)))
        self._do_binary_subscr(step)

    def _do_store_slice(self, step: Step) -> None:
        self._push(slice(*self._pop(2)))
        self._do_store_subscr(step)

    # Operators.

    def _do_binary_op(self, step: Step) -> None:
        name = _ARITHMETIC[step.value.removesuffix("=")]
        self._push(self._run.operate(name, *self._pop(2), in_place=step.value.endswith("=")))

    def _do_compare_op(self, step: Step) -> None:
        self._push(self._run.operate(_COMPARISONS[step.value], *self._pop(2)))
        if sys.version_info >= (3, 13) and step.argument & 16:
            self._do_to_bool(step)

    def _do_is_op(self, step: Step) -> None:
        self._push(self._run.is_same(*self._pop(2)) != bool(step.argument))

    def _do_contains_op(self, step: Step) -> None:
        member, thing = self._pop(2)
        self._push(self._run.contains(thing, member) != bool(step.argument))

    def _do_to_bool(self, step: Step) -> None:
        self._push(self._run.truth(self._stack.pop()))

    def _do_unary_not(self, step: Step) -> None:
        self._push(not self._run.truth(self._stack.pop()))

    def _do_unary_negative(self, step: Step) -> None:
        self._push(self._run.operate("neg", self._stack.pop()))

    def _do_unary_positive(self, step: Step) -> None:
        self._push(self._run.operate("pos", self._stack.pop()))

    def _do_unary_invert(self, step: Step) -> None:
        self._push(self._run.operate("invert", self._stack.pop()))

    # Containers and text.

    def _do_build_tuple(self, step: Step) -> None:
        self._push(tuple(self._pop(step.argument)))

    def _do_build_list(self, step: Step) -> None:
        self._push(self._pop(step.argument))

    def _do_build_slice(self, step: Step) -> None:
        self._push(slice(*self._pop(step.argument)))

    def _do_build_map(self, step: Step) -> None:
        parts = self._pop(2 * step.argument)
        self._push_dict(parts[::2], parts[1::2])

    def _do_build_const_key_map(self, step: Step) -> None:
        keys = self._stack.pop()
        self._push_dict(keys, self._pop(step.argument))

    def _push_dict(self, keys: Any, values: list[Any]) -> None:
        self._push({})
        for key, value in zip(keys, values, strict=True):
            self._run.set_item(self._stack[-1], key, value)

    def _do_map_add(self, step: Step) -> None:
        key, value = self._pop(2)
        self._run.set_item(self._stack[-step.argument], key, value)

    def _do_dict_merge(self, step: Step) -> None:
        more = self._stack.pop()
        target = self._stack[-step.argument]
        demand(type(more) is dict and target.keys().isdisjoint(self._run.guards.opened(more)))
        target.update(more)

    def _do_list_append(self, step: Step) -> None:
        member = self._stack.pop()
        self._stack[-step.argument].append(member)

    def _do_list_extend(self, step: Step) -> None:
        members = self._run.iterate(self._stack.pop())
        self._stack[-step.argument].extend(members)

    def _do_list_to_tuple(self, step: Step) -> None:
        self._push(tuple(self._stack.pop()))

    def _do_unpack_sequence(self, step: Step) -> None:
        members = [*self._run.iterate(self._stack.pop())]
        demand(len(members) == step.argument)
        self._push(*reversed(members))

    def _do_unpack_ex(self, step: Step) -> None:
        members = [*self._run.iterate(self._stack.pop())]
        after, start = divmod(step.argument, 256)
        end = len(members) - after
        demand(start <= end)
        self._push(*reversed([*members[:start], members[start:end], *members[end:]]))

    def _do_format_value(self, step: Step) -> None:
        demand(not step.argument)
        self._do_format_simple(step)

    def _do_format_simple(self, step: Step) -> None:
        demand(type(self._stack[-1]) in (int, str))
        self._push(format(self._stack.pop()))

    def _do_build_string(self, step: Step) -> None:
        self._push("".join(self._pop(step.argument)))

    # Branches and loops.

    def _jump_if(self, condition: bool, step: Step) -> None:
        if condition:
            self._next = step.value

    def _do_jump(self, step: Step) -> None:
        self._next = step.value

    def _do_pop_jump_if_true(self, step: Step) -> None:
        self._jump_if(self._run.truth(self._stack.pop()), step)

    def _do_pop_jump_if_false(self, step: Step) -> None:
        self._jump_if(not self._run.truth(self._stack.pop()), step)

    def _do_pop_jump_if_none(self, step: Step) -> None:
        self._jump_if(self._stack.pop() is None, step)

    def _do_pop_jump_if_not_none(self, step: Step) -> None:
        self._jump_if(self._stack.pop() is not None, step)

    def _do_jump_if_true_or_pop(self, step: Step) -> None:
        self._jump_or_pop(self._run.truth(self._stack[-1]), step)

    def _do_jump_if_false_or_pop(self, step: Step) -> None:
        self._jump_or_pop(not self._run.truth(self._stack[-1]), step)

    def _jump_or_pop(self, condition: bool, step: Step) -> None:
        self._jump_if(condition, step)
        if not condition:
            self._stack.pop()

    def _do_get_iter(self, step: Step) -> None:
        self._push(self._run.iterate(self._stack.pop()))

    def _do_for_iter(self, step: Step) -> None:
        member = next(self._run.iterate(self._stack[-1]), _NULL)
        if member is not _NULL:
            self._push(member)
            return
        self._stack.pop()
        # From 3.12 on a loop ends in END_FOR, and from 3.13 on in POP_TOP too. One that runs out skips them.
        self._next = step.value + (sys.version_info >= (3, 12)) + (sys.version_info >= (3, 13))

    # Calls.

    def _do_kw_names(self, step: Step) -> None:
        self._keywords = step.value

    def _do_call_kw(self, step: Step) -> None:
        self._keywords = self._stack.pop()
        self._do_call(step)

    def _do_call(self, step: Step) -> None:
        kwargs = dict(zip(self._keywords, self._pop(len(self._keywords)), strict=True))
        self._keywords = ()
        self._call(self._pop(step.argument - len(kwargs)), kwargs)

    def _do_call_function_ex(self, step: Step) -> None:
        kwargs = self._stack.pop() if step.argument & 1 else {}
        demand(type(kwargs) is dict)
        self._call([*self._run.iterate(self._stack.pop())], self._run.guards.opened(kwargs))

    def _call(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Beside the callable lies its first argument, or else a null on whichever side."""
        function, *first = [thing for thing in self._pop(2) if thing is not _NULL]
        if function is super and not args:
            args = self._own_class_and_self()
        self._push(self._run.call(function, *first, *args, **kwargs))

    def _own_class_and_self(self) -> list[Any]:
        code = self._function.__code__
        name = code.co_varnames[0]
        own = self._contents(name) if name in code.co_cellvars else self._variables[name]
        return [self._contents("__class__"), own]

    def _do_make_function(self, step: Step) -> None:
        code = self._stack.pop()
        parts = {name: self._stack.pop() for flag, name in _FUNCTION_PARTS.items() if step.argument & flag}
        while self._steps[self._next].name == "SET_FUNCTION_ATTRIBUTE":
            parts[_FUNCTION_PARTS[self._steps[self._next].argument]] = self._stack.pop()
            self._next += 1
        guards = self._run.guards
        guards.part(self._function, "__builtins__")
        namespace = guards.part(self._function, "__globals__")
        function = FunctionType(code, namespace, None, parts.get("defaults"), parts.get("closure"))
        function.__kwdefaults__ = parts.get("kwdefaults")
        self._push(function)
