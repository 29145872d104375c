"""Each statement of a program as C++, forward and in reverse.

`a` holds the cells of one evaluation, `b` its temporaries, and `g` the cotangents.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from odeflow.backends.native.compiler.cotangents import Cotangents
from odeflow.backends.native.compiler.loops import Loops, Nest
from odeflow.backends.native.compiler.lowered import Lowered
from odeflow.backends.native.compiler.operations import ELEMENTWISE
from odeflow.backends.native.compiler.program import (
    Buffer,
    Dense,
    Gather,
    Kind,
    Locate,
    Lookup,
    Map,
    Operand,
    Piece,
    Put,
    Reduce,
    Scalar,
    Scan,
    Search,
    Statement,
    is_strided,
)


class Statements:
    """Writes groups of statements, and notes what they need declared.

    Attributes:
        offsets: Where each buffer that is stored begins among the cells.
        passing: The buffers that lie among the temporaries `b` instead, since no reverse reads them.
        read_elsewhere: The buffers that another loop than their own reads.
        cotangents: Their own places. Without it they lie where their values do, and the caller clears all.
        sketching: Whether the reverse pass sketches the parameters' gradient, and does not sum it.
    """

    once = ""

    def __init__(self, lowered: Lowered, is_on_host: bool) -> None:
        self.lowered = lowered
        self.is_on_host = is_on_host
        self.loops = Loops()
        self.offsets = {lowered.state: 0, lowered.time: lowered.state.size}
        self.read_elsewhere: set[Buffer] = set()
        self.passing: set[Buffer] = set()
        self.matrices: dict[tuple[Buffer, int, int, int, int, int], str] = {}
        self.outers: set[str] = set()
        self.summed: dict[Buffer, None] = {}
        self.cotangents: Cotangents | None = None
        self.sketching = False

    def share_declarations(self, other: "Statements") -> None:
        """What this needs declared is noted with the other's."""
        self.loops = other.loops
        self.matrices = other.matrices
        self.outers = other.outers
        self.summed = other.summed

    def _entries(self, arrays: Sequence[np.ndarray]) -> Nest:
        """A nest whose iterations may run in any order."""
        return self.loops.nest(arrays)

    def _index(self, operand: Operand) -> np.ndarray:
        return operand.index + self.offsets.get(operand.buffer, 0)

    def _place(self, buffer: Buffer) -> np.ndarray:
        return np.arange(buffer.size) + self.offsets[buffer]

    def _load(self, buffer: Buffer, index: str) -> str:
        if buffer.kind is Kind.LITERAL:
            return f"splat(S({str(buffer.literal).upper()}))"
        return {
            Kind.CELL: f"{self._a(buffer)}[{index}]",
            Kind.ROW: f"in.row{buffer.start}[{index}]",
            Kind.SHARED: f"splat(in.tensors[{buffer.source}][{index}])",
            Kind.FORCED: f"in.forced[{buffer.source} + {index}]",
            Kind.NOISE: f"in.noise[{index}]",
            Kind.NUMBER: f"splat(in.numbers[{buffer.source}])",
        }[buffer.kind]

    def _a(self, buffer: Buffer) -> str:
        return "b" if buffer in self.passing else "a"

    def _g(self, buffer: Buffer) -> str:
        """The array in which a buffer's cotangent has the indices of its values."""
        shift = self.cotangents.shift(buffer) if self.cotangents else 0
        return f"(g + {shift})" if shift else "g"

    def _is_unwritten(self, buffer: Buffer) -> bool:
        return self.cotangents is not None and buffer in self.cotangents.unwritten

    def _add(self, buffer: Buffer, index: str, value: str) -> str:
        if buffer.kind is Kind.CELL:
            return f"{self._g(buffer)}[{index}] {'=' if self._is_unwritten(buffer) else '+='} {value};"
        if self.sketching:
            return f"mixture += scrambled({1000 * buffer.source} + {index}) * ({value});"
        if buffer.kind is Kind.ROW:
            return f"sums.rows.row{buffer.start}[{index}] += only(on, {value});"
        self.summed[buffer] = None
        return f"sums.shared{buffer.start}[{index}] += only(on, {value});"

    def _copy(self, array: str, pieces: Iterable[tuple[np.ndarray, Operand]], backward: bool) -> list[str]:
        """Puts each piece in its places in `array`; or, `backward`, gives it their cotangents."""
        lines = []
        for places, operand in pieces:
            if backward and not operand.live:
                continue
            header, (place, index), _ = self._entries([places, self._index(operand)])
            if backward:
                lines.append(header + self._add(operand.buffer, index, f"{array}[{place}]"))
            else:
                lines.append(f"{header}{array}[{place}] = {self._load(operand.buffer, index)};")
        return lines

    def _group(self, group: list[Statement], backward: bool) -> list[str]:
        if backward and not any(member.result.active for member in group):
            return []
        if not (backward and self.cotangents):
            return self._statements(group, backward)
        lines = self.cotangents.open_group(group) + self._statements(group, backward)
        self.cotangents.close(group)
        return lines

    def _statements(self, group: list[Statement], backward: bool) -> list[str]:
        step = group[0]
        if isinstance(step, Gather):
            places = [at + self.offsets[step.result] for at in step.places]
            array = self._g(step.result) if backward else self._a(step.result)
            return self._copy(array, zip(places, step.operands, strict=True), backward)
        if isinstance(step, Dense):
            return self._dense(step, backward)
        if isinstance(step, Reduce):
            return self._reduce(step, backward)
        if isinstance(step, Scan):
            return self._scan(step, backward)
        if isinstance(step, Locate):
            return self._locate(step)
        if isinstance(step, Piece) and not backward:
            return self._piece(step)
        if isinstance(step, Lookup | Put):
            return self._lookup(step, backward) if isinstance(step, Lookup) else self._put(step, backward)
        if isinstance(step, Scalar):
            return self._scalar(step)
        return self._maps([member for member in group if isinstance(member, Map)], backward)

    def _dense(self, step: Dense, backward: bool) -> list[str]:
        weight, x = step.operands
        n, k = weight.index.shape
        first = weight.index[0, 0]
        key = weight.buffer, first, n, k, weight.index[1, 0] - first, weight.index[0, 1] - first
        name = self.matrices.setdefault(key, f"matrix{len(self.matrices)}")
        starts = self._index(x)[:, 0]
        places = self._place(step.result)[::n]
        stride = x.index[0, 1] - x.index[0, 0]
        if not is_strided(x.index):
            return self._windows(step, name, starts, places, backward)
        count = self._together(starts)
        shape = f"{stride}" if count == 1 else f"{stride}, {count}, {starts[1] - starts[0]}"
        header, (source, out), _ = self.loops.nest([starts[::count], places[::count]])
        vectors = f"{self._a(x.buffer)} + {source}"
        if not backward:
            return [f"{header}in.{name}.apply<{shape}>({vectors}, {self._a(step.result)} + {out});"]
        given = f"{self._g(step.result)} + {out}"
        verb = "put" if self._is_unwritten(x.buffer) else "pull"
        lines = [f"in.{name}.{verb}<{shape}>({given}, {self._g(x.buffer)} + {source});"] if x.live else []
        return block(header, lines + self._outer(step, name, shape, given, vectors))

    def _together(self, starts: np.ndarray) -> int:
        """How many of a product's vectors go into one call. In one system they share loads of weights."""
        if not self.lowered.program.is_one_system or not self.is_on_host or len(starts) == 1:
            return 1
        return len(starts) if is_strided(starts[None]) else 1

    def _outer(self, step: Dense, name: str, shape: str, g: str, x: str) -> list[str]:
        """The weight's share of the cotangent."""
        n, k = step.operands[0].index.shape
        if not step.operands[0].live:
            return []
        if self.sketching:
            stride, count, pitch = (shape + ", 1, 0").split(", ")[:3]
            product = f"mix<{n}, 1>({g} + m * {n}) * mix<{k}, {stride}>({x} + m * {pitch})"
            return [f"{self.once}for (int m = 0; m < {count}; m++) mixture += {product};"]
        self.outers.add(name)
        return [f"sums.{name}.add<{shape}>({g}, {x}, on);"]

    def _windows(
        self, step: Dense, name: str, starts: np.ndarray, places: np.ndarray, backward: bool
    ) -> list[str]:
        """A product whose vectors are scattered alike, as in a convolution. Each is gathered in turn."""
        x = step.operands[1]
        size = x.index.shape[1]
        header, (source, out), _ = self.loops.nest([starts, places])
        inner, (entry, offset), _ = self.loops.nest([np.arange(size), x.index[0] - x.index[0, 0]], "j")
        lines = [f"V window[{size}];"]
        gather = f"{inner}window[{entry}] = {self._load(x.buffer, f'{source} + {offset}')};"
        if not backward:
            return block(
                header, [*lines, gather, f"in.{name}.apply<1>(window, {self._a(step.result)} + {out});"]
            )
        given = f"{self._g(step.result)} + {out}"
        if step.operands[0].live:
            lines += [gather, *self._outer(step, name, "1", given, "window")]
        if x.live:
            lines.append(f"in.{name}.put<1>({given}, window);")
            lines.append(inner + self._add(x.buffer, f"{source} + {offset}", f"window[{entry}]"))
        return block(header, lines)

    def _lookup(self, step: Lookup, backward: bool) -> list[str]:
        table, key = step.operands
        arrays = [self._place(step.result), self._index(table), step.steps, self._index(key)]
        header, (out, first, move, at), _ = self._entries(arrays)
        value = self._load(key.buffer, at)
        result = self._load(step.result, out)
        lanes = "true" if step.is_uniform else "false"
        where = _places(step, first, move)
        tensor = f"in.tensors[{table.buffer.source}]"
        if isinstance(step, Search):
            return [f"{header}{result} = search<{lanes}, {int(step.right)}>({tensor}, {where}, {value});"]
        cells = self._a(table.buffer)
        is_cell = table.buffer.kind is Kind.CELL
        if not backward:
            found = (
                f"take({cells} + {first}, {step.pitch}" if is_cell else f"look_up<{lanes}>({tensor}, {where}"
            )
            return [f"{header}{result} = {found}, {value});"]
        given = f"{self._g(step.result)}[{out}]"
        if is_cell:
            return [f"{header}put({self._g(table.buffer)} + {first}, {step.pitch}, {value}, {given});"]
        if self.sketching:
            return [f"{header}mixture += scrambled({1000 * table.buffer.source} + {first}) * {given};"]
        return [f"{header}pull_up(sums.gradients[{table.buffer.source}], {where}, {value}, {given}, on);"]

    def _locate(self, step: Locate) -> list[str]:
        knots, _ = step.operands
        places = self._place(step.result).reshape(2, -1)
        arrays = [np.arange(places.shape[1]), *places, knots.index, step.steps]
        header, (line, piece, elapsed, first, move), _ = self._entries(arrays)
        where = f"in.tensors[{knots.buffer.source}], {_places(step, first, move)}"
        results = ", ".join(self._load(step.result, at) for at in (piece, elapsed))
        return [f"{header}in.cursors{step.result.start}[{line}].locate({where}, in.now, {results});"]

    def _piece(self, step: Piece) -> list[str]:
        table, key = step.operands
        kept = f"in.coefficients{step.result.start}"
        piece = self._load(key.buffer, str(self._index(key)[0]))
        header, (at, first, move), _ = self._entries([np.arange(table.index.size), table.index, step.steps])
        where = f"in.tensors[{table.buffer.source}], {_places(step, first, move)}"
        result = self._load(step.result, f"{self.offsets[step.result]} + i")
        return [
            f"FOR_LANES(l, {piece} != {kept}.piece) {header}{kept}.load({at}, {where}, {piece}, l);",
            f"{kept}.piece = {piece};",
            f"for (int i = 0; i < {step.result.size}; i++) {result} = {kept}.values[i];",
        ]

    def _put(self, step: Put, backward: bool) -> list[str]:
        values, key = step.operands
        start = self.offsets[step.result]
        header, (first, source, at), _ = self._entries(
            [step.places + start, *map(self._index, step.operands)]
        )
        position = self._load(key.buffer, at)
        value = self._load(values.buffer, source)
        if backward:
            share = f"take({self._g(step.result)} + {first}, {step.pitch}, {position})"
            return [header + self._add(values.buffer, source, share)]
        return [
            f"for (int i = 0; i < {step.result.size}; i++) {self._a(step.result)}[{start} + i] = V();",
            f"{header}put({self._a(step.result)} + {first}, {step.pitch}, {position}, {value});",
        ]

    def _scalar(self, step: Scalar) -> list[str]:
        terms = [f"first_lane({self._load(x.buffer, str(self._index(x)[0]))})" for x in step.operands]
        lines = [
            f"const double w{at} = {formula.format(*terms)};" for at, formula in enumerate(step.formulas)
        ]
        result = self._load(step.result, str(self.offsets[step.result]))
        return block("", [*lines, f"{result} = splat(S(w{len(lines) - 1}));"])

    def _reduce(self, step: Reduce, backward: bool) -> list[str]:
        indices = [self._index(operand) for operand in step.operands]
        starts = [self._place(step.result), *(index[:, 0] for index in indices)]
        outer, (out, *firsts), _ = self._entries(starts)
        inner, offsets, _ = self.loops.nest([index[0] - index[0, 0] for index in indices], "j")
        places = [f"{first} + {offset}" for first, offset in zip(firsts, offsets, strict=True)]
        terms = [self._load(operand.buffer, at) for operand, at in zip(step.operands, places, strict=True)]
        if not backward:
            start = "splat(S(-INF))" if step.name == "max" else "-V()"
            update = f"m::max(r, {terms[0]})" if step.name == "max" else f"r + {' * '.join(terms)}"
            return block(
                outer, [f"V r = {start};", f"{inner}r = {update};", f"{self._load(step.result, out)} = r;"]
            )
        lines = [f"V d = {self._g(step.result)}[{out}];"]
        shares = ["d"] if len(terms) == 1 else [f"d * {terms[1]}", f"d * {terms[0]}"]
        if step.name == "max":
            lines += ["V ties = V();", f"{inner}ties += truth({terms[0]} == a[{out}]);", "d /= ties;"]
            shares = [f"only({terms[0]} == a[{out}], d)"]
        pulls = zip(step.operands, places, shares, strict=True)
        return block(outer, [*lines, *(inner + self._add(x.buffer, at, d) for x, at, d in pulls if x.live)])

    def _scan(self, step: Scan, backward: bool) -> list[str]:
        (operand,) = step.operands
        index = self._index(operand)
        places = self._place(step.result).reshape(index.shape)
        outer, firsts, _ = self._entries([places[:, 0], index[:, 0]])
        # The reverse of a running sum is one that runs the other way.
        lines = [(array[0] - array[0, 0])[:: -1 if backward else 1] for array in (places, index)]
        inner, offsets, _ = self.loops.nest(lines, "j")
        out, source = (f"{first} + {offset}" for first, offset in zip(firsts, offsets, strict=True))
        if backward:
            body = [f"r += {self._g(step.result)}[{out}];", self._add(operand.buffer, source, "r")]
        else:
            body = [f"r += {self._load(operand.buffer, source)};", f"{self._load(step.result, out)} = r;"]
        return block(outer, ["V r = -V();", *block(inner, body)])

    def _interleaved(self, maps: list[Map]) -> str:
        """One entry's elementary function is a long chain, which leaves the processor idle by itself."""
        is_long = any(ELEMENTWISE[step.name].costly for step in maps)
        return (
            "UNROLL_BY_4 " if is_long and self.is_on_host and not self.lowered.program.is_one_system else ""
        )

    def _maps(self, maps: list[Map], backward: bool) -> list[str]:
        own = {step.result: f"r{position}" for position, step in enumerate(maps)}
        outside = [operand for step in maps for operand in step.operands if operand.buffer not in own]
        entries = np.arange(maps[0].result.size)
        header, (entry, *indices), extents = self._entries([entries, *map(self._index, outside)])
        places = dict(zip(outside, indices, strict=True))
        loads = {operand: self._load(operand.buffer, index) for operand, index in places.items()}
        names = {load: f"x{position}" for position, load in enumerate(dict.fromkeys(loads.values()))}
        lines = [f"const V {name} = {load};" for load, name in names.items()]
        arguments = {step: [own.get(x.buffer) or names[loads[x]] for x in step.operands] for step in maps}
        cells = {result: f"[{self.offsets[result]} + {entry}]" for result in own if result in self.offsets}
        for step in maps:
            name = own[step.result]
            cell = cells.get(step.result)
            stored = cell and f"{self._a(step.result)}{cell}"
            value = stored if stored and backward else ELEMENTWISE[step.name].value.format(*arguments[step])
            store = f" {stored} = {name};" if stored and not backward else ""
            lines.append(f"const V {name} = {value};{store}")
        if not backward:
            return block(self._interleaved(maps) + header if len(extents) == 1 else header, lines)
        for result, name in own.items():
            is_owed = self.cotangents.has(result) if self.cotangents else result in self.read_elsewhere
            cotangent = f"{self._g(result)}{cells[result]}" if is_owed else "-V()"
            lines.append(f"V d{name} = {cotangent};")
        for step in reversed(maps):
            for operand, pull in step.pulled().items():
                share = pull.format(*arguments[step], g=f"d{own[step.result]}", r=own[step.result])
                if step.result.is_aside:
                    share = f"only(d{own[step.result]} != 0, {share})"
                if operand.buffer in own:
                    lines.append(f"d{own[operand.buffer]} += {share};")
                else:
                    lines.append(self._add(operand.buffer, places[operand], share))
        return block(header, lines)


def _places(step: Lookup, first: str, move: str) -> str:
    """Where the lanes read the step's table, as the `Places` of lookups.h."""
    return f"Places{{{first}, {move}, Long({step.pitch}), in.rows}}"


def block(header: str, lines: list[str], tail: str = "") -> list[str]:
    return [f"{header.rstrip()} {{".lstrip(), *(f"  {line}" for line in lines), f"}}{tail}"]
