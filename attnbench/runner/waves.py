"""Starts launches together, as a wave, since starting one takes longer than timing it.

Each builds its model, makes its first steps, and then sleeps at its gate until it has the device to itself.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from attnbench import host
from attnbench.processes.child import Launched, first_with_news
from attnbench.processes.messages import AtGate, Built, Failed
from attnbench.results.record import Footprint
from attnbench.runner.launcher import Needs

_UNKNOWN = Footprint(working_bytes=0, waiting_bytes=0)

Started = tuple[Launched, AtGate | Failed]


def first_wave(waiting: Sequence[Needs | None], room: float) -> int:
    """Count the launches in the first of as few waves as will do. A small last one would take as long to start."""
    needs = [each for each in waiting[: [*waiting, None].index(None)] if each]
    return math.ceil(len(needs) / math.ceil(len(needs) / _most_at_once(needs, room))) if needs else 1


def _most_at_once(needs: list[Needs], room: float) -> int:
    """Up to a third of the room is kept for their first steps, so that those overlap too."""
    size, held, extras = 0, 0, []
    cores, host_bytes = float(host.cores()), host.available_bytes()
    for each in needs:
        held += each.footprint.waiting_bytes
        extras.append(each.footprint.working_bytes - each.footprint.waiting_bytes)
        cores, host_bytes = round(cores - each.cores, 6), host_bytes - each.host_bytes
        if cores < 0 or host_bytes < 0 or held + max(*extras, min(sum(extras), room / 3)) > room:
            break
        size += 1
    return max(1, size)


@dataclass
class _Starter:
    place: int
    footprint: Footprint
    is_held: bool = False  # it is built, and waits for room for its first steps
    is_stepping: bool = False

    @property
    def bytes(self) -> int:
        return self.footprint.working_bytes if self.is_stepping else self.footprint.waiting_bytes


def start_wave(
    needs: Sequence[Needs | None], order: Iterable[int], room: float, start: Callable[[int], Launched]
) -> list[Started]:
    """Start the launches at these places in this order, about one for each core at a time, and wait for their gates."""
    waiting, footprints = list(order), [each.footprint if each else _UNKNOWN for each in needs]
    starting: dict[Launched, _Starter] = {}
    started: dict[int, Started] = {}
    # A few that are left over would take as long to start as all before them, so they go with those.
    passes = max(1, round(len(waiting) / host.cores()))
    width = max(host.cores(), math.ceil(len(waiting) / passes))
    while waiting or starting:
        while (
            waiting and len(starting) < width and _fits(footprints[waiting[0]].waiting_bytes, room, starting.values())
        ):
            place = waiting.pop(0)
            starting[start(place)] = _Starter(place, footprints[place])
        for child, starter in starting.items():
            if starter.is_held and _fits(starter.footprint.working_bytes - starter.bytes, room, starting.values()):
                starter.is_held, starter.is_stepping = False, True
                child.release()
        child = first_with_news(child for child, starter in starting.items() if not starter.is_held)
        answer = child.receive()
        if isinstance(answer, Built):
            starting[child].is_held = True
            continue
        started[starting.pop(child).place] = child, answer
        if isinstance(answer, Failed):
            child.close()
        else:
            room -= answer.footprint.waiting_bytes
    return [started[place] for place in range(len(needs))]


def _fits(more: int, room: float, starters: Iterable[_Starter]) -> bool:
    """Return True if the memory fits. Also return True if no launch is stepping, since none would free any."""
    starters = list(starters)
    return sum(each.bytes for each in starters) + more <= room or not any(each.is_stepping for each in starters)
