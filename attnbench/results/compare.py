"""What changed between two runs. They share no rounds, so each interval is widened by the noise between runs."""

import math
from dataclasses import dataclass

from attnbench.results.matching import same_cells
from attnbench.results.ranking import speeds
from attnbench.results.record import Cell, CodeEvent, Environment, Results, common_unit
from attnbench.results.statistics import ALPHA, Estimate, welch


@dataclass(frozen=True)
class Change:
    old: Cell
    new: Cell
    speed: Estimate | None  # new over old, where both are ok
    regression: bool

    @property
    def new_breaks(self) -> list[CodeEvent]:
        """The graph breaks that the old run lacks. They are matched by file and cause, since lines move."""
        if not self.new.compile:
            return []
        known = [(event.file, event.reason) for event in self.old.compile.breaks] if self.old.compile else []
        found = []
        for event in self.new.compile.breaks:
            if (key := (event.file, event.reason)) in known:
                known.remove(key)
            else:
                found.append(event)
        return found


def changes(old: Results, new: Results, fail_slower: float, run_noise: float) -> list[Change]:
    pairs = [(same[1], same[0]) for same in same_cells([new, old]) if len(same) == 2]
    timed = sum(a.status == "ok" and b.status == "ok" for a, b in pairs)
    found = []
    for a, b in pairs:
        speed, regression = None, a.status == "ok" and b.status != "ok"
        if a.status == "ok" and b.status == "ok":
            unit = common_unit((a, b))
            speed = welch(speeds(b, unit), speeds(a, unit), ALPHA / timed, math.log1p(run_noise))
            regression = speed.ci is not None and speed.ci[1] < 1 and speed.ratio < 1 - fail_slower
        found.append(Change(a, b, speed, regression))
    return found


def facts(environment: Environment) -> dict[str, str]:
    device = environment.device
    named = {
        "device": device.name,
        "power limit": device.power_limit_w and f"{device.power_limit_w:g} W",
        "threads": device.threads,
        "driver": environment.driver,
        **environment.versions,
        "platform": environment.platform,
        "git commit": environment.git_commit,
    }
    return {name: str(value) for name, value in named.items() if value}


def differences(old: Environment, new: Environment) -> dict[str, tuple[str, str]]:
    a, b = facts(old), facts(new)
    return {name: (a.get(name, "none"), b.get(name, "none")) for name in a | b if a.get(name) != b.get(name)}
