"""Starts trials together, since starting one takes longer than timing it, and brings each to its gate."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from attnbench.measure.jobs import AtGate, Built, Failed
from attnbench.results.record import Cell, Footprint
from attnbench.sweep.pool import capacity, room_in_memory
from attnbench.sweep.processes import Child, first_with_news
from attnbench.sweep.team import Team

_TRIALS_FOR_A_CORE = 3  # more would only put off the first result
_ALONE = Footprint(working_bytes=0, waiting_bytes=0)

Started = tuple[Child | Team, AtGate | Failed]


def next_wave(waiting: list[Cell], room: float) -> list[Cell]:
    """The first of as few waves as will do, of even size: a small last one would take as long to start."""
    footprints = []
    for cell in waiting:
        if not cell.footprint or cell.config.devices > 1:  # it runs alone
            break
        footprints.append(cell.footprint)
    if not footprints:
        return waiting[:1]
    waves = math.ceil(len(footprints) / _most_at_once(footprints, room))
    return waiting[: math.ceil(len(footprints) / waves)]


def _most_at_once(footprints: list[Footprint], room: float) -> int:
    """Up to a third of the room is kept for their first steps, so that those overlap too."""
    size, held, extras = 0, 0, []
    for footprint in footprints[: min(_TRIALS_FOR_A_CORE * capacity(), room_in_memory())]:
        held += footprint.waiting_bytes
        extras.append(footprint.working_bytes - footprint.waiting_bytes)
        if held + max(*extras, min(sum(extras), room / 3)) > room:
            break
        size += 1
    return max(1, size)


@dataclass
class _Starter:
    place: int
    footprint: Footprint
    built: bool = False
    stepping: bool = False

    @property
    def bytes(self) -> int:
        return self.footprint.working_bytes if self.stepping else self.footprint.waiting_bytes


def start_wave(wave: list[Cell], room: float, start: Callable[[Cell], Child | Team]) -> list[Started]:
    """One for each core at a time, the compiled ones first since they take longest."""
    waiting = sorted(range(len(wave)), key=lambda place: not wave[place].config.compile.enabled)
    starting: dict[Child | Team, _Starter] = {}
    started: dict[int, Started] = {}
    width = capacity()
    while waiting or starting:
        while waiting and len(starting) < width:
            footprint = wave[waiting[0]].footprint or _ALONE
            if not _fits(footprint.waiting_bytes, room, starting.values()):
                break
            place = waiting.pop(0)
            starting[start(wave[place])] = _Starter(place, footprint)
        for child, starter in starting.items():
            extra = starter.footprint.working_bytes - starter.bytes
            if starter.built and not starter.stepping and _fits(extra, room, starting.values()):
                starter.stepping = True
                child.release()
        child = first_with_news(child for child, starter in starting.items() if starter.stepping or not starter.built)
        answer = child.receive()
        if isinstance(answer, Built):
            starting[child].built = True
            continue
        started[starting.pop(child).place] = child, answer
        if isinstance(answer, Failed):
            child.close()
        else:
            room -= answer.footprint.waiting_bytes
    return [started[place] for place in range(len(wave))]


def _fits(more: int, room: float, starters: Iterable[_Starter]) -> bool:
    """Where nothing is stepping, waiting would free nothing: the footprints were too low, and an `oom` will tell."""
    starters = list(starters)
    return sum(each.bytes for each in starters) + more <= room or not any(each.stepping for each in starters)
