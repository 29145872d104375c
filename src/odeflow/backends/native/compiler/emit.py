"""A lowered field as C++: `field`, its vector-Jacobian product `pull`, and the data that they read.

Neighbouring elementwise steps share a loop, and store only what another loop reads or what is costly to
compute again.
"""

from dataclasses import replace

import numpy as np

from odeflow.backends.native.compiler.lowered import Branch, Lowered
from odeflow.backends.native.compiler.operations import ELEMENTWISE
from odeflow.backends.native.compiler.program import (
    Buffer,
    Kind,
    Map,
    Statement,
)
from odeflow.backends.native.compiler.statements import Statements, block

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


class Emitter(Statements):
    """Writes one field. `cells` is the length of `a` and `g`, which start with y and then t."""

    restrict = "__restrict "
    prefix = ""

    def __init__(self, lowered: Lowered, is_on_host: bool = False) -> None:
        super().__init__(lowered, is_on_host)
        self.guards = fuse(lowered.guards)
        self.bodies = [fuse(branch.steps) for branch in lowered.branches]
        self.groups = [group for groups in (self.guards, *self.bodies) for group in groups]
        self.read_elsewhere = {operand.buffer for branch in lowered.branches for _, operand in branch.outputs}
        self.read_elsewhere |= {branch.condition.buffer for branch in lowered.branches if branch.condition}
        self.read_elsewhere |= {x.buffer for switch in lowered.switches for x in (switch.level, switch.side)}
        for group in self.groups:
            own = {step.result for step in group}
            self.read_elsewhere |= {operand.buffer for step in group for operand in step.operands} - own
        self.cells = lowered.state.size + 1
        for step in (*lowered.guards, *(step for branch in lowered.branches for step in branch.steps)):
            is_cheap = isinstance(step, Map) and not ELEMENTWISE[step.name].costly
            if step.result in self.read_elsewhere or not is_cheap:
                # Long arrays start on a cache line, for the vectors that run along a single row.
                start = -(-self.cells // 16) * 16 if step.result.size >= 16 else self.cells
                self.offsets[step.result] = start
                self.cells = start + step.result.size
        self.rows = [buffer for buffer in lowered.program.buffers if buffer.kind is Kind.ROW]

    def source(self, reversible: bool, is_adjoint: bool) -> str:
        """The C++ text: `field`; `pull` if `reversible`; the `sketch` of adjoint.h; and the routines."""
        # In an adjoint's kernel `field` is that of augment.h. warp_field.h names a warp's accordingly.
        name = "plain_field" if is_adjoint and not self.prefix else f"{self.prefix}field"
        functions = self._field(name) + (self._pull() if reversible else [])
        if is_adjoint and not self.lowered.one_clock:
            functions += self._sketch()
        for routine in self.lowered.routines:
            functions += self._routine(routine, reversible)
        functions += _event_calls(self.lowered, reversible)
        sums = self._sums() if reversible else []
        return "\n".join([*self.loops.tables(), *self._inputs(), *sums, *functions, ""])

    def _field(self, name: str) -> list[str]:
        inline = "FN" if self.cells <= _INLINED_CELLS and len(self.groups) <= 8 else "APART"
        lines = []
        if (
            self.lowered.has_branches and self.lowered.switches
        ):  # One on a branch that is not taken is on no side.
            lines.append("for (int j = 0; j < SWITCHES; j++) a[SIDES[j]] = splat(S(NOT_A_NUMBER));")
        lines += [line for group in self.guards for line in self._group(group, backward=False)]
        lines += self._branches(backward=False)
        return block(
            f"{inline} void {name}(const Inputs& in, V* {self.restrict}a, V* {self.restrict}k)", lines
        )

    @property
    def _arrays(self) -> str:
        return f"const V* {self.restrict}a, V* {self.restrict}g, const V* {self.restrict}gk"

    def _pull(self) -> list[str]:
        header = f"FN void {self.prefix}pull(const Inputs& in, Sums& sums, {self._arrays}, M on)"
        guards = [line for group in self.guards[::-1] for line in self._group(group, backward=True)]
        return block(header, self._branches(backward=True) + guards)

    def _sketch(self) -> list[str]:
        self.sketching = True
        lines = ["V mixture = V();", *self._branches(backward=True), "return mixture;"]
        return block(f"FN V {self.prefix}sketch(const Inputs& in, {self._arrays})", lines)

    def _routine(self, name: str, reversible: bool) -> list[str]:
        """The same functions in a namespace, with cells of their own, on the same inputs and sums."""
        own = Emitter(
            replace(self.lowered, branches=self.lowered.routines[name], switches=[]), self.is_on_host
        )
        own.share_declarations(self)
        lines = [f"constexpr int CELLS = {own.cells};", *own._field("field")]
        lines += own._pull() if reversible else []
        # Events need their conditions' derivatives by y and t as they are solved.
        return block(f"namespace {name}", lines + (own._sketch() if name == "conditions" else []))

    def switch_cells(self) -> np.ndarray:
        """`[3, entries]`: the cell of each switch's level, that of its side, and whether it reads y."""
        parts = [
            np.broadcast_arrays(self._index(switch.level), self._index(switch.side), switch.reads_y)
            for switch in self.lowered.switches
        ]
        return np.concatenate([np.zeros((3, 0), int), *parts], 1)

    def _branches(self, backward: bool) -> list[str]:
        """All lanes take the same branch, since a guard never depends on the row."""
        lines = []
        for place, branch in enumerate(self.lowered.branches):
            body = self._body(branch, self.bodies[place], backward)
            if branch.condition is None:
                return body
            test = self._load(branch.condition.buffer, str(self._index(branch.condition)[0]))
            body += [f"note_branch(in.tensors[TENSORS - 1], {place});"] * (not backward)
            lines += block(f"{'else ' * (place > 0)}if (lanes_of({test} != 0))", body)
        return lines if backward else [*lines, "else note_miss(in.tensors[TENSORS - 1], a, k);"]

    def _body(self, branch: Branch, groups: list[list[Statement]], backward: bool) -> list[str]:
        lines = [line for group in groups[:: -1 if backward else 1] for line in self._group(group, backward)]
        copies = self._copy("gk" if backward else "k", branch.outputs, backward)
        return copies + lines if backward else lines + copies

    def _inputs(self) -> list[str]:
        members = [
            "const S* tensors[TENSORS];",
            "S numbers[NUMBERS];",
            "double wide[NUMBERS];",
            "Long rows[L];",
        ]
        members += [f"V row{buffer.start}[{buffer.size}];" for buffer in self.rows]
        prepare = ["for (int i = 0; i < TENSORS; i++) in.tensors[i] = tensors[i];"]
        prepare += ["for (int i = 0; i < NUMBERS; i++) in.numbers[i] = S(in.wide[i] = numbers[i]);"]
        if self.lowered.switches:
            members.append("V forced[SWITCHES];")
            prepare.append("for (V& side : in.forced) side = splat(S(NOT_A_NUMBER));")
        for (buffer, first, n, k, wn, wk), name in self.matrices.items():
            members.append(f"Matrix<{n}, {k}, {wn}, {wk}> {name};")
            prepare.append(f"in.{name}.prepare(tensors[{buffer.source}] + {first});")
        load = [_for_row(buffer, "LANE(in.row{start}[i], l) = tensors{entry};") for buffer in self.rows]
        load.append("in.rows[l] = row;")
        return [
            *block("struct Inputs", members, ";"),
            *block("FN void prepare(Inputs& in, const S* const* tensors, const double* numbers)", prepare),
            *block(f"FN void load_row(Inputs& in, const S* const* tensors, {_ROW})", load),
        ]

    def _sums(self) -> list[str]:
        rows = [buffer for buffer in self.rows if buffer.active]
        members = block("struct", [f"V row{buffer.start}[{buffer.size}];" for buffer in rows], " rows;")
        members.append("S* const* gradients;")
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
            *block("struct Sums", members, ";"),
            *block("FN void flush(const Sums& sums, S* const* gradients)", flush),
            *block(f"FN void store_row(const Sums& sums, S* const* gradients, {_ROW})", store),
        ]


def _event_calls(lowered: Lowered, reversible: bool) -> list[str]:
    """`act` and `pull_action`, which take an event by its index."""
    if not lowered.form.events:
        return []
    acting = [index for index, event in enumerate(lowered.form.events) if event.has_action]
    cells = " + ".join(["conditions::CELLS", *(f"action{index}::CELLS" for index in acting)])
    lines = [f"constexpr int EVENT_CELLS = {cells};"]
    calls = [f"if (e == {index}) action{index}::field(in, a, k);" for index in acting]
    lines += block("APART void act(int e, const Inputs& in, V* a, V* k)", calls)
    if reversible:
        header = (
            "APART void pull_action(int e, const Inputs& in, Sums& sums, const V* a, V* g, const V* gk, M on)"
        )
        lines += block(header, [f"if (e == {x}) action{x}::pull(in, sums, a, g, gk, on);" for x in acting])
    return lines


def _for_row(buffer: Buffer, statement: str) -> str:
    entry = f"[{buffer.source}][place<{buffer.stride}>(i, row, rows)]"
    return f"for (int i = 0; i < {buffer.size}; i++) " + statement.format(start=buffer.start, entry=entry)
