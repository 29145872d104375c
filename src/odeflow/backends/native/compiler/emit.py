"""A lowered field as C++: `field`, its vector-Jacobian product `pull`, and the data that they read.

`a` holds the cells of one evaluation, and `g` their cotangents. Neighbouring elementwise steps share a loop,
and store only what another loop reads or what is costly to compute again.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from odeflow.backends.native.compiler.loops import Loops, Nest
from odeflow.backends.native.compiler.lower import Lowered
from odeflow.backends.native.compiler.operations import ELEMENTWISE
from odeflow.backends.native.compiler.program import (
    Buffer,
    Dense,
    Gather,
    Kind,
    Map,
    Operand,
    Reduce,
    Scan,
    Statement,
)

_INLINED_CELLS = 48
"""A field up to this size is copied into every stage, so that its values can stay in registers."""

_ROW = "int l, Long row, Long rows"


def fuse(steps: list[Statement]) -> list[list[Statement]]:
    """Groups of steps, in an order that can run. Only maps of one size share a group, entry by entry."""
    groups: list[list[Statement]] = []
    home: dict[Buffer, int] = {}
    for step in steps:
        latest = max((home.get(operand.buffer, -1) for operand in step.operands), default=-1)
        aligned = all(
            np.array_equal(operand.index, np.arange(operand.buffer.size))
            for operand in step.operands
            if home.get(operand.buffer) == latest
        )
        candidates = range(max(latest + (not aligned), 0), len(groups)) if isinstance(step, Map) else ()
        maps = (at for at in candidates if isinstance(groups[at][0], Map))
        fits = (at for at in maps if groups[at][0].result.size == step.result.size)
        home[step.result] = next(fits, len(groups))
        if home[step.result] == len(groups):
            groups.append([])
        groups[home[step.result]].append(step)
    return groups


class Emitter:
    """Writes one field. `cells` is the length of `a` and `g`, which start with y and then t."""

    restrict = "__restrict "
    once = ""
    prefix = ""

    def __init__(self, lowered: Lowered) -> None:
        self.lowered = lowered
        self.loops = Loops()
        self.groups = fuse(lowered.program.steps)
        self.read_elsewhere = {operand.buffer for _, operand in lowered.outputs}
        for group in self.groups:
            own = {step.result for step in group}
            self.read_elsewhere |= {operand.buffer for step in group for operand in step.operands} - own
        self.offsets = {lowered.state: 0, lowered.time: lowered.state.size}
        self.cells = lowered.state.size + 1
        for step in lowered.program.steps:
            is_cheap = isinstance(step, Map) and not ELEMENTWISE[step.name].costly
            if step.result in self.read_elsewhere or not is_cheap:
                # Long arrays start on a cache line, for the vectors that run along a single row.
                start = -(-self.cells // 16) * 16 if step.result.size >= 16 else self.cells
                self.offsets[step.result] = start
                self.cells = start + step.result.size
        self.rows = [buffer for buffer in lowered.program.buffers if buffer.kind is Kind.ROW]
        self.matrices: dict[tuple[Buffer, int, int, int, int, int], str] = {}
        self.outers: set[str] = set()
        self.summed: dict[Buffer, None] = {}
        self.sketching = False

    def source(self, reversible: bool, sketched: bool) -> str:
        """The C++ text: `field`; `pull` if `reversible`; and `sketch`, for adjoint.h, if `sketched`."""
        inline = "FN" if self.cells <= _INLINED_CELLS and len(self.groups) <= 8 else "APART"
        # In an adjoint's kernel `field` is that of augment.h. warp_field.h names a warp's accordingly.
        name = "plain_field" if sketched and not self.prefix else f"{self.prefix}field"
        own = self.restrict
        field = [line for group in self.groups for line in self._group(group, backward=False)]
        field += self._copy("k", self.lowered.outputs, backward=False)
        functions = _block(f"{inline} void {name}(const Inputs& in, V* {own}a, V* {own}k)", field)
        arrays = f"const V* {own}a, V* {own}g, const V* {own}gk"
        if reversible:
            header = f"FN void {self.prefix}pull(const Inputs& in, Sums& sums, {arrays}, M on)"
            pull = _block(header, self._pull())
            functions += self._sums() + pull
        if sketched:
            self.sketching = True
            sketch = ["V mixture = V();", *self._pull(), "return mixture;"]
            functions += _block(f"FN V {self.prefix}sketch(const Inputs& in, {arrays})", sketch)
        return "\n".join([*self.loops.tables(), *self._inputs(), *functions, ""])

    def _entries(self, arrays: Sequence[np.ndarray]) -> Nest:
        """A nest whose iterations may run in any order."""
        return self.loops.nest(arrays)

    def _pull(self) -> list[str]:
        lines = self._copy("gk", self.lowered.outputs, backward=True)
        return lines + [line for group in reversed(self.groups) for line in self._group(group, backward=True)]

    def _inputs(self) -> list[str]:
        members = ["const S* tensors[TENSORS];", "S numbers[NUMBERS];"]
        members += [f"V row{buffer.start}[{buffer.size}];" for buffer in self.rows]
        prepare = ["for (int i = 0; i < TENSORS; i++) in.tensors[i] = tensors[i];"]
        prepare += ["for (int i = 0; i < NUMBERS; i++) in.numbers[i] = S(numbers[i]);"]
        for (buffer, first, n, k, wn, wk), name in self.matrices.items():
            members.append(f"Matrix<{n}, {k}, {wn}, {wk}> {name};")
            prepare.append(f"in.{name}.prepare(tensors[{buffer.source}] + {first});")
        load = [_for_row(buffer, "LANE(in.row{start}[i], l) = tensors{entry};") for buffer in self.rows]
        return [
            *_block("struct Inputs", members, ";"),
            *_block("FN void prepare(Inputs& in, const S* const* tensors, const double* numbers)", prepare),
            *_block(f"FN void load_row(Inputs& in, const S* const* tensors, {_ROW})", load),
        ]

    def _sums(self) -> list[str]:
        rows = [buffer for buffer in self.rows if buffer.active]
        members = _block("struct", [f"V row{buffer.start}[{buffer.size}];" for buffer in rows], " rows;")
        flush = []
        for buffer in self.summed:
            members.append(f"V shared{buffer.start}[{buffer.size}];")
            deposit = f"deposit(gradients[{buffer.source}] + i, total(sums.shared{buffer.start}[i]));"
            flush.append(f"for (int i = 0; i < {buffer.size}; i++) {deposit}")
        for (buffer, first, n, k, wn, wk), name in self.matrices.items():
            if name in self.outers:
                members.append(f"Outer<{n}, {k}> {name};")
                flush.append(f"sums.{name}.flush<{wn}, {wk}>(gradients[{buffer.source}] + {first});")
        store = [_for_row(x, "deposit(&gradients{entry}, LANE(sums.rows.row{start}[i], l));") for x in rows]
        return [
            *_block("struct Sums", members, ";"),
            *_block("FN void flush(const Sums& sums, S* const* gradients)", flush),
            *_block(f"FN void store_row(const Sums& sums, S* const* gradients, {_ROW})", store),
        ]

    def _index(self, operand: Operand) -> np.ndarray:
        return operand.index + self.offsets.get(operand.buffer, 0)

    def _place(self, buffer: Buffer) -> np.ndarray:
        return np.arange(buffer.size) + self.offsets[buffer]

    def _load(self, buffer: Buffer, index: str) -> str:
        if buffer.kind is Kind.LITERAL:
            return f"splat(S({str(buffer.literal).upper()}))"
        return {
            Kind.CELL: f"a[{index}]",
            Kind.ROW: f"in.row{buffer.start}[{index}]",
            Kind.SHARED: f"splat(in.tensors[{buffer.source}][{index}])",
            Kind.NUMBER: f"splat(in.numbers[{buffer.source}])",
        }[buffer.kind]

    def _add(self, buffer: Buffer, index: str, value: str) -> str:
        if buffer.kind is Kind.CELL:
            return f"g[{index}] += {value};"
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
        step = group[0]
        if backward and not any(member.result.active for member in group):
            return []
        if isinstance(step, Gather):
            places = [at + self.offsets[step.result] for at in step.places]
            return self._copy("g" if backward else "a", zip(places, step.operands, strict=True), backward)
        if isinstance(step, Dense):
            return self._dense(step, backward)
        if isinstance(step, Reduce):
            return self._reduce(step, backward)
        if isinstance(step, Scan):
            return self._scan(step, backward)
        return self._maps([member for member in group if isinstance(member, Map)], backward)

    def _dense(self, step: Dense, backward: bool) -> list[str]:
        weight, x = step.operands
        n, k = weight.index.shape
        first = weight.index[0, 0]
        stride = x.index[0, 1] - x.index[0, 0]
        key = weight.buffer, first, n, k, weight.index[1, 0] - first, weight.index[0, 1] - first
        name = self.matrices.setdefault(key, f"matrix{len(self.matrices)}")
        header, (source, out), _ = self.loops.nest([self._index(x)[:, 0], self._place(step.result)[::n]])
        if not backward:
            return [f"{header}in.{name}.apply<{stride}>(a + {source}, a + {out});"]
        lines = [f"in.{name}.pull<{stride}>(g + {out}, g + {source});"] * x.live
        if weight.live and self.sketching:
            lines.append(f"{self.once}mixture += mix<{n}, 1>(g + {out}) * mix<{k}, {stride}>(a + {source});")
        elif weight.live:
            self.outers.add(name)
            lines.append(f"sums.{name}.add<{stride}>(g + {out}, a + {source}, on);")
        return _block(header, lines)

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
            return _block(outer, [f"V r = {start};", f"{inner}r = {update};", f"a[{out}] = r;"])
        lines = [f"V d = g[{out}];"]
        shares = ["d"] if len(terms) == 1 else [f"d * {terms[1]}", f"d * {terms[0]}"]
        if step.name == "max":
            lines += ["V ties = V();", f"{inner}ties += truth({terms[0]} == a[{out}]);", "d /= ties;"]
            shares = [f"only({terms[0]} == a[{out}], d)"]
        pulls = zip(step.operands, places, shares, strict=True)
        return _block(outer, [*lines, *(inner + self._add(x.buffer, at, d) for x, at, d in pulls if x.live)])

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
            body = [f"r += g[{out}];", self._add(operand.buffer, source, "r")]
        else:
            body = [f"r += {self._load(operand.buffer, source)};", f"a[{out}] = r;"]
        return _block(outer, ["V r = -V();", *_block(inner, body)])

    def _maps(self, maps: list[Map], backward: bool) -> list[str]:
        own = {step.result: f"r{position}" for position, step in enumerate(maps)}
        outside = [operand for step in maps for operand in step.operands if operand.buffer not in own]
        entries = np.arange(maps[0].result.size)
        header, (entry, *indices), _ = self._entries([entries, *map(self._index, outside)])
        places = dict(zip(outside, indices, strict=True))
        loads = {operand: self._load(operand.buffer, index) for operand, index in places.items()}
        names = {load: f"x{position}" for position, load in enumerate(dict.fromkeys(loads.values()))}
        lines = [f"const V {name} = {load};" for load, name in names.items()]
        arguments = {step: [own.get(x.buffer) or names[loads[x]] for x in step.operands] for step in maps}
        cells = {result: f"[{self.offsets[result]} + {entry}]" for result in own if result in self.offsets}
        for step in maps:
            name = own[step.result]
            cell = cells.get(step.result)
            value = f"a{cell}" if cell and backward else ELEMENTWISE[step.name].value.format(*arguments[step])
            store = f" a{cell} = {name};" if cell and not backward else ""
            lines.append(f"const V {name} = {value};{store}")
        if not backward:
            return _block(header, lines)
        for result, name in own.items():
            cotangent = f"g{cells[result]}" if result in self.read_elsewhere else "-V()"
            lines.append(f"V d{name} = {cotangent};")
        for step in reversed(maps):
            for operand, pull in step.pulled().items():
                share = pull.format(*arguments[step], g=f"d{own[step.result]}", r=own[step.result])
                if operand.buffer in own:
                    lines.append(f"d{own[operand.buffer]} += {share};")
                else:
                    lines.append(self._add(operand.buffer, places[operand], share))
        return _block(header, lines)


def _for_row(buffer: Buffer, statement: str) -> str:
    entry = f"[{buffer.source}][place<{buffer.stride}>(i, row, rows)]"
    return f"for (int i = 0; i < {buffer.size}; i++) " + statement.format(start=buffer.start, entry=entry)


def _block(header: str, lines: list[str], tail: str = "") -> list[str]:
    return [f"{header.rstrip()} {{".lstrip(), *(f"  {line}" for line in lines), f"}}{tail}"]
