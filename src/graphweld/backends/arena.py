"""The memory plan: an offset in one arena for every temporary buffer, shared among those that never meet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from graphweld.backends.allocation import first_fit
from graphweld.fusion.buffers import Buffer
from graphweld.fusion.indices import typical
from graphweld.fusion.steps import Define, FusedGraph, Loop, Require, Step, bodies, buffers_of, walk
from graphweld.ir import Dim, dims
from graphweld.system import aligned

_FIRST_STEPS = 64  # the room for the rows of a loop with no fixed length, until a call needs more
# A size from data gets room for its bound up to this many bytes, and beyond it only what it turns out to need.
_AMPLE = 2**28
CEILING = "·ceiling"  # the limit that stands for _AMPLE, which a caller who cannot allocate lifts like any other


@dataclass
class Arena:
    """Buffers of fixed size come first. The others share slots, whose offsets are worked out for each call.

    A slot is elastic if its buffers' sizes depend on the data. It starts at a guess, and `run` asks for more.
    """

    offsets: dict[Buffer, Dim] = field(default_factory=dict)  # in bytes
    fixed_bytes: int = 0
    slots: dict[str, list[Dim]] = field(default_factory=dict)  # the symbol for each one's offset -> what it must hold
    elastic: dict[Buffer, str] = field(default_factory=dict)  # the buffers in elastic slots
    defined: set[str] = field(default_factory=set)  # the sizes that are read from data
    limits: dict[str, Dim] = field(default_factory=dict)  # the most that each size which a run finds is taken to be
    rooms: dict[str, str] = field(default_factory=dict)  # for those with no bound: the symbol for the room added

    @property
    def nbytes(self) -> Dim:
        """Roughly, if there are slots: each counts as the size that is usually its largest."""
        return sum((sizes[0] for sizes in self.slots.values()), start=self.fixed_bytes)

    def most(self, size: Dim) -> Dim:
        return dims.upper_bound(size, self.limits)

    def needed(self, size: Dim) -> Dim:
        """The room for a size, once the data has told its part."""
        return dims.upper_bound(size, {name: self.limits[name] for name in self.limits.keys() - self.defined})

    def is_elastic(self, size: Dim) -> bool:
        if self.defined.isdisjoint(dims.symbols(size)):
            return False
        return not isinstance(most := self.most(size), int) or most > _AMPLE

    def add_limit(self, name: str, first: int) -> None:
        self.rooms[name] = f"·room{len(self.rooms)}"
        self.limits[name] = dims.symbol(self.rooms[name]) + first


def plan_arena(plan: FusedGraph) -> Arena:
    arena = Arena()
    arena.add_limit(CEILING, _AMPLE)
    for step in walk(plan.steps):
        if isinstance(step, Define):
            arena.defined.add(step.symbol)
            if step.bound is None:
                arena.add_limit(step.symbol, 0)
            else:
                arena.limits[step.symbol] = arena.most(step.bound)
        elif isinstance(step, Loop) and step.flag:
            arena.add_limit(step.counter, _FIRST_STEPS)

    lives: dict[Buffer, range] = {}
    end = _note_lives(plan.steps, 0, lives)
    lives |= {buffer: range(lives.get(buffer, range(0)).start, end + 1) for buffer in plan.late.values()}
    products = _bounded_products(plan.steps, arena.defined)
    elastic = {buffer for buffer in lives if arena.is_elastic(buffer.nbytes)}
    sizes = {x: arena.most(_replaced(x.nbytes, products) if x in elastic else x.nbytes) for x in lives}
    largest_first = sorted(lives, key=lambda buffer: -typical(sizes[buffer]))

    fixed = {x: aligned(size) for x in largest_first if x not in elastic and isinstance(size := sizes[x], int)}
    for (buffer, size), offset in zip(fixed.items(), first_fit([(size, lives[x]) for x, size in fixed.items()])):
        arena.offsets[buffer], arena.fixed_bytes = offset, max(arena.fixed_bytes, offset + size)
    for is_elastic in (False, True):
        buffers, first = [x for x in largest_first if x not in fixed and (x in elastic) == is_elastic], len(arena.slots)
        for buffer, number in zip(buffers, first_fit([(1, lives[buffer]) for buffer in buffers])):
            slot = f"·slot{first + number}"
            arena.slots[slot] = list(dict.fromkeys([*arena.slots.get(slot, ()), sizes[buffer]]))
            arena.offsets[buffer] = dims.symbol(slot)
            if is_elastic:
                arena.elastic[buffer] = slot
    return arena


def _bounded_products(steps: Sequence[Step], defined: set[str]) -> dict[dims.Monomial, Dim]:
    """What a requirement says that a product of sizes from data cannot exceed, as a reshape's does."""
    bounds: dict[dims.Monomial, Dim] = {}
    for condition in (step.condition for step in steps if isinstance(step, Require)):
        for atoms, factor in dims.terms(condition).items():
            product = dims.from_terms({atoms: 1})
            rest, own = condition - factor * product, dims.symbols(product) & defined
            if factor < 0 and len(own) > 1 and own.isdisjoint(dims.symbols(rest)):
                bounds.setdefault(atoms, rest // -factor)
    return bounds


def _replaced(size: Dim, products: dict[dims.Monomial, Dim]) -> Dim:
    return sum(n * products.get(atoms, dims.from_terms({atoms: 1})) for atoms, n in dims.terms(size).items())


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
