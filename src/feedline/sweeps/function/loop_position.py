"""Whether a function that is called again from a checkpoint comes back to where it was taken.

A resumed call runs its set-up and the top of its loop, and then reaches its first safe point. It
continues as the first call did if it stands at the same place, no iterator holds a position that
the variables do not show, and all variables that will be read before they are written are the same.
A `CallState` records that, a checkpoint stores its `digests`, and a resume compares them.

That comparison alone decides whether a checkpoint is used. `LoopPosition.obstacle` predicts it when
the checkpoint is due, so that a useless one does not replace a good one, and the user hears early.
"""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from feedline.common.identity import CODE
from feedline.data.loader.access import place_of
from feedline.data.loader.loader import Loader
from feedline.sweeps.function.flow import Iteration, Loop, flow_of, names_in
from feedline.sweeps.function.frames import (
    UNKNOWN,
    CountingLoop,
    Frame,
    TakesBatches,
    is_trial,
    readable_frames,
    running_frames,
)
from feedline.sweeps.function.loader_data import LoaderData
from feedline.sweeps.function.process import ProcessState
from feedline.sweeps.function.tracking import parts_of
from feedline.sweeps.function.variables import SCALARS, Variables, attributes_of, read_clocks

_PLACE, _TRACKED, _LOADER = "the place in the code", "what is tracked", "the loader's position"
_OF_DATA = "Change nothing in a dataset or a transform while it reads a row."
_EXISTENCE = {"exists", "is_file", "isfile", "getsize", "stat"}


@dataclass(frozen=True)
class Obstacle:
    """Why a checkpoint cannot be used. Unless it `lasts`, it is gone at the start of a pass."""

    line: str
    cause: str
    fix: str
    lasts: bool = True

    def __str__(self) -> str:
        outcome = (
            "cannot resume from here, and would go back to an earlier checkpoint or to its start"
            if self.lasts
            else "cannot resume in the middle of this loop, and would go back to the loop's start"
        )
        return f"{self.line}: A trial {outcome}, because {self.cause}. {self.fix}"


@dataclass
class CallState:
    """Where the function stands at a safe point, and what it holds beside the tracked objects."""

    line: str
    digests: dict[str, str] = field(default_factory=dict)
    hidden: list[Obstacle] = field(default_factory=list)
    """The state that no digest covers."""
    elsewhere: list[Obstacle] = field(default_factory=list)
    """The loops that a resumed call would begin at another count."""
    carried: dict[str, bool] = field(default_factory=dict)
    """The variables that a loop assigns and carries to its next round, and if across passes."""
    recomputed: set[str] = field(default_factory=set)
    """The variables that a resumed call computes afresh on its way here."""
    steady: set[str] = field(default_factory=set)
    """The objects that it makes for each pass, and that the pass must therefore not change."""
    lines: dict[str, str] = field(default_factory=dict)
    fixes: dict[str, str] = field(default_factory=dict)
    """What to do about each variable that does not belong in a tracked dict."""
    large: set[str] = field(default_factory=set)
    """The parts of the loaders' data, which a quick look leaves out."""
    used_by_data: set[str] = field(default_factory=set)
    """The names of the tracked objects that reading a batch may use."""
    looks_for_files: bool = False

    def has_place_of(self, digests: Mapping[str, str] | None) -> bool:
        return digests is not None and self.digests.get(_PLACE) == digests.get(_PLACE)

    def difference(self, digests: Mapping[str, str]) -> str | None:
        """Say how a resumed call at this position differs from the checkpoint's, if it does."""
        if self.hidden:
            return self.hidden[0].cause
        for name in dict.fromkeys([*digests, *self.digests]):
            if digests.get(name) != self.digests.get(name):
                if name in (_PLACE, _TRACKED, _LOADER):
                    return f"{name} is not as it was"
                return f"{_shown(name)} is not as it was. {self.fix(name).rstrip('.')}"
        return None

    def fix(self, name: str) -> str:
        key = name.rpartition(".")[2]
        if name in self.fixes:
            return self.fixes[name]
        if name.startswith(CODE):
            return "Keep that value in a dict that trial.track(state=state) gets."
        if ".dataset" in name:
            return (
                "If the loop changes it, give the dataset a state_dict and a load_state_dict, and "
                "track it too. If it is a cache, use fl.cached."
            )
        return f'Keep `{name}` as state["{key}"], in a dict that trial.track(state=state) gets.'


class LoopPosition:
    """Follows one call of the function from one safe point to the next."""

    def __init__(self, tracked: Mapping[str, Any], process: ProcessState) -> None:
        self._tracked, self._process, self._began = tracked, process, read_clocks()
        self.loader: Loader | None = None
        self.tracks = 0
        """The number of calls of `trial.track` so far."""
        self.begins_pass, self.follows_report = False, True
        self.is_looking = False
        """Whether it is reading the function's variables, such as `trial.step`."""
        self._reported_at: dict[int, tuple[Any, int]] = {}
        self._counters: list[dict[str, Any]] = []
        self._at_pass_start: dict[str, str] | None = None

    def reported(self) -> None:
        self.follows_report = True
        if self.loader is not None:
            self._reported_at = {id(f): (f.f_code, f.f_lasti) for f in running_frames()}

    def begin_pass(self) -> None:
        """Note the loops' counters, since the pass may assign to the same name, as to `_`."""
        self.begins_pass, self._at_pass_start = True, None
        self._counters = [
            {name: value for name, value in frame.f_locals.items() if type(value) is int}
            for frame in running_frames()
        ][::-1]

    def next_loop(self, *, in_header: bool) -> Loop | None:
        """Return the loop that the function is about to begin, if nothing happens before that."""
        frames = readable_frames()
        if not frames or any(frame.loops for frame in frames):
            return None
        frame, flow = frames[0], frames[0].flow
        loop = next((loop for loop in flow.loops if loop.head > frame.index), None)
        if loop is None or (in_header and frame.index < flow.header(loop)):
            return None
        if not in_header and any(
            flow.steps[index].argval == "step" and is_trial(frame.value(flow.stacks[index][-1]))
            for index in range(flow.header(loop), loop.head)
            if flow.steps[index].opname == "LOAD_ATTR"
        ):
            return None  # The header is a later place to land, which has all variables bound.
        timed = {
            flow.lines[assignment.index]
            for assignment in flow.assignments
            if assignment.name in frame.timers
        }
        for index in range(frame.index + 1, flow.header(loop)):
            acts = flow.steps[index].opname in ("STORE_ATTR", "STORE_SUBSCR") or flow.is_call(index)
            if acts and flow.lines[index] not in timed:
                return None
        return loop

    def ended_loop(self) -> Loop | None:
        """Return the function's only running loop, if the running call is its last statement."""
        frames = readable_frames()
        loops = [loop for frame in frames for loop in frame.loops]
        is_last = len(loops) == 1 and loops == frames[0].loops
        return loops[0] if is_last and frames[0].flow.ends(loops[0], frames[0].index) else None

    def here(self, top_of: Loop | None = None, *, is_quick: bool = False) -> CallState:
        """Describe the present position, or else that at the top of the innermost frame's loop."""
        self.is_looking = True
        try:
            frames = [Frame(frame) for frame in running_frames()][::-1]
            position, variables = self._describe(frames, top_of)
            self._read_surroundings(position, frames, variables, is_quick=is_quick)
            return position
        except Exception as error:  # The variables may hold anything at all.
            cause = f"its variables cannot be read ({type(error).__name__}: {error})"
            fix = "Keep the loop's state in tracked objects."
            return CallState("The function", hidden=[Obstacle("The function", cause, fix)])
        finally:
            self.is_looking = False

    def obstacle(self, now: CallState, first: CallState | None) -> Obstacle | None:
        """Say why a resumed call would not come back to `now`. This call came to `first` first."""
        if self.begins_pass:
            self._at_pass_start = now.digests
        found = [*now.hidden, *now.elsewhere]
        if first is None or not now.has_place_of(first.digests):
            cause = f"a resumed call comes to {first.line} first" if first else "of the code above"
            fix = (
                "Take the tracked loader's batches at one place, and look at one with "
                "loader.peek()."
                if self.loader is not None
                else "Call trial.track just before the loop, and trial.checkpoint last in it."
            )
            found.append(Obstacle(now.line, cause, fix))
        else:
            found += self._changes(now, first)
        return _joined([each for each in found if each.lasts] or found) if found else None

    def _changes(self, now: CallState, first: CallState) -> list[Obstacle]:
        found = []
        if (
            not first.large
        ):  # The first look was a quick one, so this is the earliest that it knows.
            first.large = now.large
            first.digests |= {name: now.digests[name] for name in now.large}
        for name, digest in now.digests.items():
            owners = {name, name.partition(".")[0]}
            has_changed = digest != first.digests.get(name)
            if has_changed and (name in now.carried or not owners & now.recomputed):
                lasts = now.carried.get(name, True)
            elif owners & now.steady and digest != (self._at_pass_start or first.digests).get(name):
                lasts = False
            else:
                continue
            if name == _TRACKED:
                cause, fix = "it calls trial.track in its loop", "Track everything before the loop."
            else:
                cause, fix = f"{_shown(name)} has changed and is not tracked", now.fix(name)
            found.append(Obstacle(now.lines.get(name, now.line), cause, fix, lasts))
        return found

    def _describe(self, frames: list[Frame], top_of: Loop | None) -> tuple[CallState, Variables]:
        position, places = CallState(frames[-1].line(), recomputed={_LOADER}), []
        variables = Variables(self._tracked, self.loader, self._began)
        # The frames down to the loop over the pass have stood still since the pass began.
        passes = [bool(self._pass_loop(frame)) and not frame.is_generator for frame in frames]
        passing = passes.index(True) if any(passes) else -1
        set_up, is_inside_loop = set[str](), False
        for depth, frame in enumerate(frames):
            flow, index = frame.flow, frame.index
            variables.note_code(frame.code, frame.globals, frame.locals)
            if frame is frames[-1] and top_of is not None:
                index = top_of.head
                live = set(flow.live[index if flow.is_for(index) else flow.header(top_of)])
                self._check_next_round(position, frame)
            else:
                counters = self._counters[depth] if depth <= passing else {}
                live = set(flow.live[index + 1])
                live |= self._read_stack(position, frame, variables, counters)
            live -= frame.timers
            places.append((frame.code.co_name, flow.ordinal(index)))
            assigned = self._read_loops(position, frame, live)
            recomputed = frame.own if is_inside_loop else assigned
            position.recomputed |= recomputed
            set_up |= (live & frame.own) - recomputed
            if depth <= passing:
                position.steady |= {n for n in live if not isinstance(frame.variable(n), SCALARS)}
            is_inside_loop |= bool(frame.loops)
            for name in sorted(live):
                variables.add(name, frame.variable(name))
                if assignment := frame.definition(name, index):
                    position.lines[name] = frame.line(assignment.index)
        position.recomputed -= set_up  # A helper may have the same name for it.
        position.steady &= position.recomputed
        position.fixes = variables.fixes
        position.digests = {_PLACE: repr(places), _TRACKED: str(self.tracks)}
        if self.loader is not None:
            position.digests[_LOADER] = repr(place_of(self.loader))
        return position, variables

    def _pass_loop(self, frame: Frame) -> Iteration | None:
        for node in frame.pending:
            if isinstance(node, Iteration):
                source = frame.source(node.iterable, self.loader)
                if isinstance(source, TakesBatches) and source.is_pass:
                    return node
        return None

    def _read_stack(
        self, position: CallState, frame: Frame, variables: Variables, counters: Mapping[str, Any]
    ) -> set[str]:
        """Account for what a frame holds in no variable. Return the variables that this uses."""
        used = set[str]()
        for node in frame.pending:
            if not isinstance(node, Iteration):
                used |= names_in(node)
                if any(isinstance(each, ast.Call | ast.Subscript) for each in ast.walk(node)):
                    cause = "this statement holds a value that it computed before the batch"
                    fix = "Train in a statement of its own."
                    position.hidden.append(Obstacle(frame.line(), cause, fix))
                continue
            source = frame.source(node.iterable, self.loader)
            if isinstance(source, CountingLoop) and (name := self._counter(frame, node)):
                shadowed = (
                    sum(s.name == name for s in frame.flow.assignments if s.index >= node.head) > 1
                )
                value = frame.variable(name)
                value = counters.get(name, value) if shadowed else value
                variables.add(name, value)
                self._check_start(position, frame, node, source, name, value)
                used |= names_in(*source.limits)
            elif not isinstance(source, TakesBatches) or node.head != frame.index:
                position.hidden.append(_unknown_loop(frame, node))
            elif not source.is_plain or frame.flow.collects(node.head):
                used |= names_in(node.iterable)
                if not self._is_first_round(frame, node.head, source):
                    position.hidden.append(_counting_loop(frame, frame.targets(node)))
        match frame.running:
            case ast.Call(function, arguments) if frame.is_builtin(function):
                used |= names_in(*arguments)
                source = frame.source(arguments[0], self.loader) if arguments else None
                is_harmless = isinstance(source, TakesBatches) and (
                    (source.is_plain and frame.value(function) is next)
                    or (source.is_pass and self.begins_pass)
                )
                if not is_harmless:
                    position.hidden.append(_counting_loop(frame, []))
            case ast.Call():
                pass
            case _ if frame.flow.steps[frame.index].opname not in ("FOR_ITER", "SEND"):
                position.hidden.append(_counting_loop(frame, []))
        return used

    def _counter(self, frame: Frame, loop: Iteration) -> str | None:
        """Return a counting loop's variable, unless it was assigned again on the way here."""
        name, *others = frame.targets(loop) or [""]
        assignment = frame.definition(name, frame.index)
        is_intact = assignment is not None and assignment.index == loop.head + 1
        return name if is_intact and not others and not frame.flow.collects(loop.head) else None

    def _is_first_round(self, frame: Frame, head: int, source: TakesBatches) -> bool:
        if source.is_pass:
            return self.begins_pass
        code, offset = self._reported_at.get(frame.id, (None, 0))
        index = flow_of(code).index(offset) if code is frame.code else -1
        reported_inside = any(loop.head == head and index in loop for loop in frame.loops)
        return self.follows_report and not reported_inside and not frame.is_generator

    def _check_start(
        self,
        position: CallState,
        frame: Frame,
        loop: Iteration,
        counts: CountingLoop,
        name: str,
        value: Any,
    ) -> None:
        position.recomputed.add(name)
        start = frame.resumed_value(counts.start, loop.head)
        if start is not UNKNOWN and start != value:
            obstacle = self._other_start(frame, loop, name)
            following = frame.value(ast.BinOp(ast.Name(name), ast.Add(), counts.step))
            if self.loader is None and start == following:
                obstacle = replace(
                    obstacle, fix="Make trial.checkpoint() the loop's last statement."
                )
            position.elsewhere.append(obstacle)

    def _check_next_round(self, position: CallState, frame: Frame) -> None:
        """After a round's last statement, a resumed `for` must begin with the next round."""
        for node in frame.pending:
            if isinstance(node, Iteration) and node.head < frame.index:
                counts, name = frame.source(node.iterable, None), self._counter(frame, node)
                if not isinstance(counts, CountingLoop) or name is None:
                    position.hidden.append(_unknown_loop(frame, node))
                    continue
                start = frame.resumed_value(counts.start, node.head)
                following = frame.value(ast.BinOp(ast.Name(name), ast.Add(), counts.step))
                if start is UNKNOWN or start != following:
                    position.hidden.append(self._other_start(frame, node, name))

    def _other_start(self, frame: Frame, loop: Iteration, name: str) -> Obstacle:
        start = "trial.step" if self.loader is None else "loader.epoch"
        fix = (
            f"Loop over epochs with `for {name} in range({start}, epochs)`, and over steps with "
            f'`for {name} in range(state["{name}"], steps)`, where state is a tracked dict.'
        )
        return Obstacle(frame.line(loop.head), f"`{name}` would not continue from its value", fix)

    def _read_loops(self, position: CallState, frame: Frame, live: set[str]) -> set[str]:
        """Note the variables that the frame's running loops carry, and return all that they assign.

        One that the set-up derives from the checkpoint, as in `epoch = trial.step`, is no obstacle.
        """
        batches, assigned = self._pass_loop(frame), set[str]()
        for loop in frame.loops:
            is_pass = batches is not None and batches.head == loop.head
            stored = {assignment.name for assignment in frame.assignments(loop)} & frame.own
            assigned |= stored
            if is_pass and self.begins_pass:
                continue
            for name in stored & live & frame.flow.carried_by(loop):
                value, assignment = frame.variable(name), frame.definition(name, loop.head)
                is_computed = (
                    assignment and names_in(assignment.value) and isinstance(value, int | float)
                )
                if not (
                    assignment
                    and is_computed
                    and frame.resumed_value(assignment.value, assignment.index) == value
                ):
                    position.carried.setdefault(name, not is_pass)
        return assigned

    def _read_surroundings(
        self, position: CallState, frames: list[Frame], variables: Variables, *, is_quick: bool
    ) -> None:
        """Add what the frames' variables do not show, and complete the digests.

        That is the tracked objects' own attributes, such as a temperature that the loop lowers,
        the user's modules, the state of the process, and the loaders' data.
        """
        steps = [step for frame in frames for step in frame.flow.steps]
        assigned = {step.argval for step in steps if step.opname == "STORE_ATTR"}
        assigned -= {step.argval for step in steps if step.opname == "LOAD_ATTR"}

        def add(path: str, value: Any, is_loaded: bool = False) -> None:
            variables.add(path, value)
            if is_loaded or path.rpartition(".")[2] in assigned:
                position.recomputed.add(path)

        for name, obj in self._tracked.items():
            variables.add_structure(name, obj)
            for attribute in attributes_of(name, obj, variables.uses.attributes):
                add(*attribute)
        variables.add_dicts()
        variables.add_modules()
        variables.add_read_back()
        for name, value in self._process.changes(variables.uses):
            variables.add(name, value)
            position.fixes[name] = (
                "Set it before the loop, and keep what changes in a tracked dict."
            )
        for name, obj in self._tracked.items():
            if isinstance(obj, Loader):
                data = LoaderData(name, obj, variables.uses, variables.restored)
                for path, value in data.small.items():
                    add(path, value)
                self._read_data(position, variables, data, is_quick=is_quick)
        for name in variables.unreadable:
            cause = f"`{name}` holds an iterator or another object whose state cannot be read"
            fix = "Take batches from a tracked fl.Loader, or make that object where it is used."
            position.hidden.append(Obstacle(position.lines.get(name, position.line), cause, fix))
        position.recomputed |= {
            path for path in position.large if path.rpartition(".")[2] in assigned
        }
        position.digests |= variables.identity.values
        position.looks_for_files = not _EXISTENCE.isdisjoint(variables.uses.attributes)

    def _read_data(
        self, position: CallState, variables: Variables, data: LoaderData, *, is_quick: bool
    ) -> None:
        for path, value in () if is_quick else data.large.items():
            position.large.add(path)
            position.digests[path], is_complete = variables.digest(value)
            if not is_complete and variables.uses.reaches_data:
                variables.unreadable.append(path)
        position.used_by_data |= {
            name
            for name, obj in self._tracked.items()
            if not data.tracked.isdisjoint(map(id, [obj, *parts_of(obj).values()]))
        }
        # The loader reads ahead of its safe points, and its workers read copies of the data.
        for path, is_tracked in data.changing.items():
            lasts = is_tracked or data.keeps_workers
            if lasts or (data.has_workers and not self.begins_pass):
                cause = f"`{path}` changes while the loader reads it"
                position.hidden.append(Obstacle(position.line, cause, _OF_DATA, lasts))
            variables.fixes[path] = _OF_DATA


def _shown(name: str) -> str:
    return f"a value in `{name.removeprefix(CODE)}`" if name.startswith(CODE) else f"`{name}`"


def _joined(obstacles: list[Obstacle]) -> Obstacle:
    """Name the first few together, so that one edit fixes them all."""
    causes, fixes = zip(*((each.cause, each.fix) for each in obstacles[:4]), strict=True)
    cause, fix = ", and ".join(dict.fromkeys(causes)), " ".join(dict.fromkeys(fixes))
    return replace(obstacles[0], cause=cause, fix=fix)


def _unknown_loop(frame: Frame, loop: Iteration) -> Obstacle:
    names = ", ".join(frame.targets(loop))
    return Obstacle(
        frame.line(loop.head),
        f"the loop over `{names}` has a position that cannot be restored",
        "Loop over a range with a variable of its own, or over a tracked fl.Loader: "
        "trial.track(loader=loader). With a DataLoader, call trial.checkpoint() after each epoch.",
    )


def _counting_loop(frame: Frame, targets: list[str]) -> Obstacle:
    held = f"`{targets[0]}`" if len(targets) > 1 else "this statement"
    return Obstacle(
        frame.line(),
        f"{held} depends on the batches so far",
        "Loop with `for batch in loader`, and count with loader.current.step.",
        lasts=False,
    )
