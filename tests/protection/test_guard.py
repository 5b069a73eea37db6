"""Where there is no private view, a command ends before it changes an old file, and its new ones are removed."""

import shlex
import sys
from pathlib import Path

import pytest

from tests.helpers import cells_of
from tests.protection.helpers import succeeded, with_the_guard

in_docker = pytest.mark.parametrize("place", ["user in Docker"], indirect=True)


@in_docker
@pytest.mark.parametrize(
    ("code", "verb"),
    [
        ("open(b'out/../out/last.pt', 'a')", "append to"),
        ("open('best.pt', 'r+')", "write to"),
        ("os.chdir('out'); os.truncate('last.pt', 0)", "overwrite"),
        ("open('new', 'w').close(); os.replace('new', 'out/last.pt')", "replace"),
        ("os.rename('out/last.pt', 'old.pt')", "rename"),
        ("os.system('rm -f out/last.pt')", "remove"),
        ("os.fchmod(os.open('out/last.pt', os.O_RDONLY), 0)", "change the mode, owner or times of"),
        ("open(f\"/dev/fd/{os.open('out/last.pt', os.O_RDONLY)}\", 'w')", "overwrite"),
        ("try: open('out/last.pt', 'w')\nexcept BaseException: print('swallowed')", "overwrite"),
    ],
)
def test_a_change_to_an_old_file_ends_the_run_first(place, code, verb):
    outcome = place.start_unharmed(code)
    assert f"about to {verb} {place.project / 'out/last.pt'}," in outcome.stopped
    assert outcome.output == ""


@in_docker
def test_an_old_file_is_not_written_under_a_new_name(place):
    assert "about to overwrite" in place.start_unharmed("os.link('log.txt', 'new'); open('new', 'w')").stopped


@with_the_guard
def test_new_files_lie_beside_old_ones_and_go_at_the_end(place):
    code = (
        "os.makedirs('out/step-3/shards'); Path('out/step-3/shards/0').write_text('x'); os.chmod('out/step-3', 0o500)"
    )
    code += "; os.system('echo shell > new.txt; cat new.txt; cp -a out/step-2/. empty; ls empty')"
    outcome = place.start_unharmed(code)
    assert (succeeded(outcome), outcome.mechanism) == ("shell\nmodel.pt\n", "guard")


@in_docker
def test_the_argument_that_it_names_allows_this_file_and_the_earlier_ones(place):
    stopped = place.start("open(\"a b's, c.bin\", 'w')", may_write=["out"]).stopped
    (argument,) = shlex.split(stopped.rpartition("`--`: ")[2])
    (cell, *_) = cells_of({"script": {"command": [sys.executable]}}, argument)
    assert cell.config.script.may_write == (str(Path("out").resolve()), str(Path("a b's, c.bin").resolve()))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["bare"], indirect=True)
def test_where_nothing_can_protect_the_files_the_run_is_refused_until_the_user_agrees(place):
    script = Path(__file__).parent.parent / "script/scripts/plain.py"
    refused = place.rank(sys.executable, script, "--write=new.txt")
    assert (refused.returncode, Path("new.txt").exists()) == (2, False)
    assert "script.protect=false" in refused.stderr
    done = place.rank(sys.executable, script, "--write=new.txt", keys=["attention=as_is", "script.protect=false"])
    assert (done.returncode, Path("new.txt").exists()) == (0, True), done.stderr
    assert "the script's files stay" in done.stdout


@with_the_guard
def test_a_folder_that_tar_has_given_its_time_is_still_the_scripts_own(place):
    """Setting the time of modification alone is reported twice: by the folder's watch and by its parent's."""
    line = "mkdir -p own/a && touch own/a/file && touch -m -d 2020-01-01 own/a && mv own/a own/b"
    succeeded(place.start_unharmed(["sh", "-c", line]))


@with_the_guard
@pytest.mark.parametrize("names", ["'own', 'own.log'", "'own.log', 'own'", "'own.log', 'missing/own.log'"])
def test_a_rename_that_fails_leaves_an_open_file_the_scripts_own(place, names):
    code = f"os.mkdir('own'); log = open('own.log', 'w')\ntry: os.rename({names})\nexcept OSError: print('refused')"
    assert "refused" in succeeded(place.start_unharmed(code))


@with_the_guard
@pytest.mark.parametrize(
    "move",
    [
        "os.system('mv own.log other')",  # it first asks not to replace, which fails
        "import contextlib\nwith contextlib.suppress(OSError): os.rename('own.log', f'/dev/shm/{os.getpid()}')",
    ],
)
def test_an_open_file_stays_the_scripts_own_whichever_way_a_rename_fails(place, move):
    succeeded(place.start_unharmed(f"open('other', 'w').close(); log = open('own.log', 'w')\n{move}"))
