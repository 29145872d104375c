"""A lowered field as C++: `field`, its vector-Jacobian product `pull`, and the data that they read.

Neighbouring elementwise steps share a loop, and store only what another loop reads or what is costly to
compute again.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from odeflow.backends.native.compiler.cells import read_in_reverse, temporaries
from odeflow.backends.native.compiler.cotangents import Cotangents
from odeflow.backends.native.compiler.lowered import Branch, Lowered
from odeflow.backends.native.compiler.operations import ELEMENTWISE
from odeflow.backends.native.compiler.program import (
    Buffer,
    Kind,
    Locate,
    Map,
    Piece,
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
    """Writes one field. Its `cells` in `a`, and their cotangents in `g`, start with y and then t."""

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
        self.temporaries = 0
        self._lay_out()
        self.rows = [buffer for buffer in lowered.program.buffers if buffer.kind is Kind.ROW]
        self.routines: dict[str, Emitter] = {
            name: type(self)(replace(lowered, branches=branches, switches=[], routines={}), is_on_host)
            for name, branches in lowered.routines.items()
        }

    @property
    def terms(self) -> list["Emitter"]:
        """Those whose functions a stage may call: its own, and the diffusion's."""
        return [self, self.routines["diffusion"]] if self.lowered.form.noise else [self]

    @property
    def _is_straight(self) -> bool:
        """Whether only `field` and `pull` use the cells. A switch's level is read and pulled from outside."""
        return self.is_on_host and not (self.lowered.has_branches or self.lowered.switches)

    def _lay_out(self) -> None:
        steps = [*self.lowered.guards, *(step for branch in self.lowered.branches for step in branch.steps)]
        stored = [step.result for step in steps if step.result in self.read_elsewhere or not _is_cheap(step)]
        if self._is_straight and sum(buffer.size for buffer in stored) > _INLINED_CELLS:
            self.passing = set(stored) - read_in_reverse(self.groups, set(stored))
            outputs = {operand.buffer for _, operand in self.lowered.branches[0].outputs}
            places, self.temporaries = temporaries(self.groups, self.passing, outputs)
            self.offsets |= places
        for buffer in stored:
            if buffer not in self.passing:
                self.offsets[buffer] = -(-self.cells // 16) * 16 if buffer.size >= 16 else self.cells
                self.cells = self.offsets[buffer] + buffer.size

    @property
    def values(self) -> int:
        """How many an evaluation stores."""
        return self.cells + sum(buffer.size for buffer in self.passing)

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
        inline = "FN" if self.values <= _INLINED_CELLS and len(self.groups) <= 8 else "APART"
        lines = ["V* __restrict b = in.temporaries;"] * bool(self.passing)
        # A switch on a branch that is not taken is on no side.
        if self.lowered.has_branches and self.lowered.switches:
            lines.append("for (int j = 0; j < SWITCHES; j++) a[SIDES[j]] = splat(S(NOT_A_NUMBER));")
        lines += [line for group in self.guards for line in self._group(group, backward=False)]
        lines += self._branches(backward=False)
        return block(
            f"{inline} void {name}(const Inputs& in, V* {self.restrict}a, V* {self.restrict}k)", lines
        )

    @property
    def _arrays(self) -> str:
        return f"const V* {self.restrict}a, V* {self.restrict}g, const V* {self.restrict}gk"

    def _reverse(self) -> list[str]:
        if self._is_straight:
            self.cotangents = Cotangents(self.offsets, [self.lowered.state, self.lowered.time])
        lines = ["const Unread b;"] * bool(self.passing) + self._branches(backward=True)
        return lines + [line for group in self.guards[::-1] for line in self._group(group, backward=True)]

    def _pull(self) -> list[str]:
        header = f"FN void {self.prefix}pull(const Inputs& in, Sums& sums, {self._arrays}, M on)"
        return block(header, self._reverse())

    def _sketch(self) -> list[str]:
        self.sketching = True
        lines = ["V mixture = V();", *self._reverse(), "return mixture;"]
        return block(f"FN V {self.prefix}sketch(const Inputs& in, {self._arrays})", lines)

    @property
    def cleared(self) -> int:
        """How many of the cotangents the caller of `pull` must clear. It is known once that is written."""
        return self.lowered.state.size + 1 if self.cotangents else self.cells

    @property
    def room(self) -> int:
        """The length of `a` and of `g`, likewise."""
        return max(self.cells, self.cotangents.arena.size if self.cotangents else 0)

    def _routine(self, name: str, reversible: bool) -> list[str]:
        """The same functions in a namespace, with cells of their own, on the same inputs and sums."""
        own = self.routines[name]
        own.share_declarations(self)
        self.temporaries = max(self.temporaries, own.temporaries)
        lines = own._field(f"{self.prefix}field") + (own._pull() if reversible else [])
        # Events need their conditions' derivatives by y and t as they are solved.
        lines += own._sketch() if name == "conditions" else []
        return block(
            f"namespace {name}", [f"constexpr int CELLS = {own.room}, CLEARED = {own.cleared};", *lines]
        )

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
        if not backward:
            lines = [line for group in groups for line in self._group(group, backward)]
            return lines + self._copy("k", branch.outputs, backward)
        outputs = [operand for _, operand in branch.outputs if operand.live]
        lines = self.cotangents.open(outputs, may_assign=True) if self.cotangents else []
        lines += self._copy("gk", branch.outputs, backward)
        return lines + [line for group in groups[::-1] for line in self._group(group, backward)]

    def _inputs(self) -> list[str]:
        members = [
            "const S* tensors[TENSORS];",
            "S numbers[NUMBERS];",
            "double wide[NUMBERS];",
            "Long rows[L];",
            "V* temporaries;",
            "mutable T now;",
        ]
        members += [f"V row{buffer.start}[{buffer.size}];" for buffer in self.rows]
        prepare = ["for (int i = 0; i < TENSORS; i++) in.tensors[i] = tensors[i];"]
        prepare += ["for (int i = 0; i < NUMBERS; i++) in.numbers[i] = S(in.wide[i] = numbers[i]);"]
        if self.lowered.form.noise:
            members.append("V noise[DRAWS];")
        if self.lowered.switches:
            members.append("V forced[SWITCHES];")
            prepare.append("for (V& side : in.forced) side = splat(S(NOT_A_NUMBER));")
        for (buffer, first, n, k, wn, wk), name in self.matrices.items():
            members.append(f"Matrix<{n}, {k}, {wn}, {wk}> {name};")
            prepare.append(f"in.{name}.prepare(tensors[{buffer.source}] + {first});")
        load = [_for_row(buffer, "LANE(in.row{start}[i], l) = tensors{entry};") for buffer in self.rows]
        load.append("in.rows[l] = row;")
        for member, forget in _signal_members(self.lowered):
            members.append(member)
            load.append(forget)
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


def _signal_members(lowered: Lowered) -> Iterator[tuple[str, str]]:
    """What the lanes remember of signals: each declaration, and how a lane forgets it for a new row."""
    for step in lowered.program.steps:
        start = step.result.start
        if isinstance(step, Locate):
            forget = f"for (Cursor& cursor : in.cursors{start}) cursor.forget(l);"
            yield f"mutable Cursor cursors{start}[{step.result.size // 2}];", forget
        elif isinstance(step, Piece):
            declaration = f"mutable Coefficients<{step.result.size}> coefficients{start};"
            yield declaration, f"in.coefficients{start}.forget(l);"


def _is_cheap(step: Statement) -> bool:
    return isinstance(step, Map) and not ELEMENTWISE[step.name].costly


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
