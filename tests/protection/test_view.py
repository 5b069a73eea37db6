"""Where a private view can be had, a command changes its files as it likes, and none of that is real."""

import os
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from tests.protection import machines
from tests.protection.helpers import as_root, succeeded, with_a_view

CLEARS = "shutil.rmtree(OUT); os.mkdir(OUT); Path(OUT, 'last.pt').write_text('new'); print(os.listdir(OUT))"


@with_a_view
def test_output_outside_the_working_folder_is_cleared_and_every_start_finds_it_whole(place):
    code = f"OUT = {str(place.elsewhere / 'out')!r}; print(sorted(os.listdir(OUT))); {CLEARS}"
    for _ in range(2):
        outcome = place.start_unharmed(code)
        assert succeeded(outcome) == "['last.pt', 'step-1', 'step-2']\n['last.pt']\n"
        assert (outcome.mechanism, outcome.starts) == ("view", 1)


@as_root
@pytest.mark.parametrize("place", ["user"], indirect=True)
def test_a_groups_folder_is_changed_and_one_without_rights_is_not(place):
    for path in (place.project, *place.project.rglob("*")):
        os.lchown(path, machines.USER + 2, machines.USER + 1)
        if not path.is_symlink():
            path.chmod(0o775)
    code = f"OUT = 'out'; {CLEARS}; open('log.txt', 'a').write('!'); print(open('log.txt').read()[-4:])\n"
    code += f"print(os.access('.', os.W_OK), os.access({str(place.root)!r}, os.W_OK))\n"
    code += f"try: open({str(place.root / 'new')!r}, 'w')\nexcept PermissionError: print('refused')"
    assert succeeded(place.start_unharmed(code)) == "['last.pt']\ntxt!\nTrue False\nrefused\n"


@as_root
@with_a_view
def test_a_folder_with_a_mount_below_it(place):
    (data := place.project / "data").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "data", data], check=True)
    try:
        (data / "tokens").write_text("abc")
        code = f"OUT = 'out'; {CLEARS}; os.rename('data/tokens', 'tokens'); print(open('tokens').read())"
        assert succeeded(place.start_unharmed(code)) == "['last.pt']\nabc\n"
    finally:
        subprocess.run(["umount", data], check=True)


@as_root
def test_root_can_make_a_folder_at_the_top(place):
    top = Path("/", place.root.name)
    assert succeeded(place.start(f"os.mkdir('{top}'); print(os.listdir('{top}'))")) == "[]\n"
    assert not top.exists()


@with_a_view
def test_clearing_the_folder_that_holds_the_ranking_leaves_attnbench_its_own(place):
    (run := place.project / "runs/train").mkdir(parents=True)
    (run / "results.json").write_text("{}")
    code = "import json; shutil.rmtree('runs'); Path(json.loads(os.environ['ATTNBENCH_ORDERS'])['folder'], 'x').touch()"
    succeeded(place.start(code, run=run))
    assert (run / "results.json").exists()
    assert (run / "cache/recording/x").exists()


def test_a_process_that_is_inside_a_folder_before_it_is_private_makes_the_command_start_again(place):
    code = f"os.fchdir(os.open({str(place.elsewhere)!r}, os.O_RDONLY)); OUT = 'out'; {CLEARS}"
    outcome = place.start_unharmed(code)
    assert (succeeded(outcome), outcome.starts) == ("['last.pt']\n", 2)


def test_more_than_memory_should_hold_goes_to_the_disk_and_is_gone_afterwards(place):
    with (place.project / "tokens.bin").open("wb") as huge:
        huge.truncate(1 << 40)
    code = (
        "open('out/last.pt', 'w'); print(shutil.disk_usage('out/last.pt').total == shutil.disk_usage('log.txt').total)"
    )
    asks = "if shutil.disk_usage('.').total != shutil.disk_usage('log.txt').total: open('tokens.bin', 'r+b')\n"
    outcome = place.start(asks + code)
    assert (succeeded(outcome), outcome.starts) == ("True\n", 2)
    assert sorted(os.listdir(place.run)) == ["cache", "log"]


def test_a_socket_of_the_users_own_server_is_reached_beside_new_files(place):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("server")
        server.listen()
        code = "import socket; open('new', 'w'); socket.socket(socket.AF_UNIX).connect('server'); print('connected')"
        assert succeeded(place.start_unharmed(code)) == "connected\n"


@pytest.mark.slow
@with_a_view
def test_a_script_that_clears_and_overwrites_its_output_from_native_code_is_simply_ranked(place):
    with sqlite3.connect("metrics.db") as database:
        database.execute("create table loss(step)")
    database.close()
    Path("train.py").write_text(
        "import os, sqlite3, torch\n"
        "assert os.path.getsize('out/last.pt') < 100, 'an earlier start has left its checkpoint'\n"
        "os.system('rm -rf out && mkdir out')\n"
        "sqlite3.connect('metrics.db').execute('drop table loss')\n"
        "weight = torch.nn.Parameter(torch.randn(1, 2, 16, 8)); optimizer = torch.optim.SGD([weight], lr=1e-3)\n"
        "for x in torch.utils.data.DataLoader(torch.randn(100_000, 2, 1, 8), num_workers=1):\n"
        "    torch.nn.functional.scaled_dot_product_attention(weight + x, weight, weight).sum().backward()\n"
        "    optimizer.step(); torch.save(weight, 'out/last.pt')\n"
    )
    launch = f"export PYTHONPATH=.; {sys.executable} -I train.py > log.txt"
    before, shared = place.snapshot(), set(os.listdir("/dev/shm"))
    done = place.rank("sh", "-c", launch)
    assert done.returncode == 0, done.stderr
    assert {path: now for path, now in place.snapshot().items() if path in before or "project" in path} == before
    assert not [name for name in set(os.listdir("/dev/shm")) - shared if "attnbench" in name]
