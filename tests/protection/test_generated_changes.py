"""Commands that change files at random. SEEDS=N runs more of them, and RANKINGS=N more whole rankings."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

from tests.protection.helpers import HERE, MACHINES, succeeded, wait_for, with_a_view

SEEDS = int(os.environ.get("SEEDS", "3"))
RANKINGS = int(os.environ.get("RANKINGS", "3"))
PROTECTED = [name for name in MACHINES if name != "bare"]


def changing(place, seed, count):
    return [sys.executable, HERE / "changer.py", seed, count, ".", place.elsewhere]


def kill_and_wait(process, number, place):
    process.send_signal(number)
    process.wait()
    wait_for(lambda: not place.processes())


@with_a_view
@pytest.mark.parametrize("seed", range(SEEDS))
def test_in_the_view_each_change_does_what_it_does_outside_and_none_is_real(place, seed):
    inside = succeeded(place.start_unharmed(changing(place, seed, 80)))
    outside = subprocess.run(place.on_this_machine(*changing(place, seed, 80)), capture_output=True, text=True)
    assert inside.splitlines() == outside.stdout.splitlines()
    assert len({line.split()[-1] for line in inside.splitlines()}) > 10  # so many changes took effect


@pytest.mark.parametrize("place", ["root in Docker", "user in Docker"], indirect=True)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_under_the_guard_old_files_end_it_and_its_own_change_freely(place, seed):
    assert "the file is as it was" in place.start_unharmed(changing(place, seed, 80)).stopped
    own = "import runpy; from tests.protection import changer; changer.plant(Path('own'))\n"
    own = f"sys.path.insert(0, {str(HERE.parent.parent)!r}); {own}"
    own += f"sys.argv[1:] = ['{seed}', '80', 'own']; runpy.run_path(changer.__file__, run_name='__main__')"
    assert len(succeeded(place.start_unharmed(own)).splitlines()) == 80


@pytest.mark.parametrize("place", PROTECTED, indirect=True)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_start_that_is_cut_off_at_any_moment_leaves_the_files_as_they_were(place, seed):
    generator = random.Random(seed)
    # Under the guard it would end at once among old files, so it makes a tree of its own.
    roots = ["own"] if "namespaces" in place.restrictions else [".", str(place.elsewhere)]
    code = f"sys.path.insert(0, {str(HERE)!r}); import changer, random; changer.plant(Path('own'))\n"
    code += f"generator = random.Random({seed})\nwhile True: changer.change(generator, list(map(Path, {roots})))"
    command, before = place.starter(code), place.snapshot()
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as start:
        wait_for(lambda: (place.run / "log").exists() and (place.run / "log").stat().st_size)
        time.sleep(generator.uniform(0, 0.5))
        kill_and_wait(start, generator.choice([signal.SIGINT, signal.SIGKILL]), place)
    assert start.returncode < 0
    assert place.snapshot() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "seed"), [(PROTECTED[seed // 3 % len(PROTECTED)], seed) for seed in range(RANKINGS)], indirect=["place"]
)
def test_a_ranking_leaves_the_files_as_they_were_however_it_ends(place, seed):
    generator, ending = random.Random(seed), [None, signal.SIGINT, signal.SIGKILL][seed % 3]
    roots = [".", place.elsewhere]
    script = [sys.executable, HERE / "changer.py", seed, 10, *roots, "--train"]
    if "namespaces" in place.restrictions:
        plant = f"import sys; sys.path.insert(0, {str(HERE)!r}); import changer; changer.plant(changer.Path('own'))"
        script = ["sh", "-c", '"$0" -c "$1" && "$0" "$2" "$3" 10 own --train', sys.executable, plant, script[1], seed]
    command, before = place.ranker(*script), place.snapshot()
    with subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    ) as ranking:
        if ending:
            stage = generator.choice(["Recording", "Timing"])
            assert any(stage in line for line in ranking.stderr)
            time.sleep(generator.uniform(0, 5))
            kill_and_wait(ranking, ending, place)
        errors = ranking.stderr.read()
    assert ranking.returncode in (0, *([130, -ending] if ending else [])), errors
    # attnbench's own processes import torch and matplotlib, which make their caches.
    ours = ("home/.cache", "home/.config", "tmp/torchinductor_")
    assert {path: state for path, state in place.snapshot().items() if not path.startswith(ours)} == before
    assert ending or (place.run / "ranking/logs/script-1.log").read_text().count("[(") > 20  # each change is a line
