"""The memory plan: an offset in one arena for every temporary buffer, shared among those that never meet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from graphweld.ir import Dim, dims
from graphweld.schedule.indices import typical
from graphweld.schedule.machine import CACHE_LINE
from graphweld.schedule.steps import Define, Loop, Plan, Step, bodies, buffers_of, walk
from graphweld.schedule.storage import Buffer

_FIRST_ROOM = 64  # for a size that nothing bounds, until a call needs more


@dataclass
class Arena:
    """Buffers of fixed size come first. The others share slots, whose offsets are worked out for each call."""

    offsets: dict[Buffer, Dim]  # in bytes
    fixed_bytes: int
    slots: dict[str, list[Dim]]  # the symbol for each slot's offset -> the sizes that it must hold
    limits: dict[str, Dim]  # the most that each size that depends on data may be
    rooms: dict[str, str]  # for those with no bound: the symbol for how much room has been added

    @property
    def nbytes(self) -> Dim:
        """Roughly, if there are slots: each counts as the size that is usually its largest."""
        return sum((sizes[0] for sizes in self.slots.values()), start=self.fixed_bytes)

    def most(self, size: Dim) -> Dim:
        return dims.upper_bound(size, self.limits)


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % CACHE_LINE


def plan_arena(plan: Plan) -> Arena:
    arena = Arena({}, 0, {}, {}, {})
    for step in walk(plan.steps):
        if isinstance(step, Define) and step.bound is not None:
            arena.limits[step.symbol] = arena.most(step.bound)
        elif isinstance(step, Define) or (isinstance(step, Loop) and step.flag):
            name = step.symbol if isinstance(step, Define) else step.counter
            arena.rooms[name] = f"·room{len(arena.rooms)}"
            arena.limits[name] = dims.symbol(arena.rooms[name]) + _FIRST_ROOM

    lives: dict[Buffer, range] = {}
    end = _note_lives(plan.steps, 0, lives)
    lives |= {buffer: range(lives.get(buffer, range(0)).start, end + 1) for buffer in plan.late.values()}
    sizes = {buffer: arena.most(buffer.nbytes) for buffer in lives}
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)  # at each time, the stretches in use
    busy: dict[str, set[int]] = {}
    for buffer in sorted(lives, key=lambda buffer: -typical(sizes[buffer])):
        size, life = sizes[buffer], lives[buffer]
        if isinstance(size, int):
            offset = _first_gap({stretch for time in life for stretch in taken[time]}, size)
            for time in life:
                taken[time].append((offset, offset + aligned(size)))
            arena.offsets[buffer], arena.fixed_bytes = offset, max(arena.fixed_bytes, offset + aligned(size))
        else:
            slot = next((slot for slot in busy if busy[slot].isdisjoint(life)), f"·slot{len(busy)}")
            busy.setdefault(slot, set()).update(life)
            arena.slots[slot] = list(dict.fromkeys([*arena.slots.get(slot, ()), size]))
            arena.offsets[buffer] = dims.symbol(slot)
    return arena


def _first_gap(stretches: set[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, stop in sorted(stretches):
        if start - offset >= size:
            break
        offset = max(offset, stop)
    return offset


def _note_lives(steps: Sequence[Step], time: int, lives: dict[Buffer, range]) -> int:
    """Numbers the steps from `time`, and notes when each buffer is in use. Returns the next number."""

    def extend(buffer: Buffer, times: range) -> None:
        life = lives.get(buffer, times)
        lives[buffer] = range(min(life.start, times.start), max(life.stop, times.stop))

    for step in steps:
        start, time = time, time + 1
        for body in bodies(step):
            time = _note_lives(body, time, lives)
        # What comes into a loop or leaves it lives through all of its steps. A buffer that leaves is pinned.
        for inner in walk([step]) if isinstance(step, Loop) else [step]:
            for buffer in buffers_of(inner):
                if buffer.is_temporary and (inner is step or buffer.is_pinned or lives[buffer].start <= start):
                    extend(buffer, range(start, time))
    return time
