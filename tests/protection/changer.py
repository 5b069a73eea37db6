"""Changes the files under some folders in many ways, at random, and prints what each change did.

python changer.py SEED COUNT FOLDER... [--train]
"""

import ctypes
import errno
import hashlib
import mmap
import os
import random
import shutil
import socket
import sqlite3
import stat
import subprocess
import sys
import time
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
libc.fopen.restype = ctypes.c_void_p
FOLDERS = ("out", "out/step-1", "out/step-1/shards", "out/step-2", "empty")
FILES = ("log.txt", "a b's, c.bin", "out/last.pt", "out/step-1/model.pt", "out/step-1/shards/0", "out/step-2/model.pt")
NEW = ("new", "out/new", "out/step-1/new", "empty/new", "new/new", "out.old", "out.old/last.pt")


def plant(root):
    for name in FOLDERS:
        (root / name).mkdir(parents=True)
    for name in FILES:
        (root / name).write_text(f"a week of training in {name}")
    (root / "latest").symlink_to("out/step-2")
    (root / "best.pt").symlink_to("out/last.pt")


def snapshot(root, *, with_times=False):
    found = {}
    for path in sorted(root.rglob("*")):
        status = path.lstat()
        what = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None  # noqa: PTH115
        when = status.st_mtime_ns if with_times and not stat.S_ISDIR(status.st_mode) else None
        found[str(path.relative_to(root))] = (stat.filemode(status.st_mode), what, when)
    return found


def shell(line, *paths):
    return subprocess.run(["sh", "-c", line, "sh", *paths], capture_output=True).returncode


def in_c(name, *arguments):
    if getattr(libc, name)(*(bytes(x) if isinstance(x, Path) else x for x in arguments)) in (None, -1):
        raise OSError(ctypes.get_errno(), name)


def write_in_c(a, b):
    if not (stream := ctypes.c_void_p(libc.fopen(bytes(a), b"w"))):
        raise OSError(ctypes.get_errno(), "fopen")
    libc.fputs(b"from C", stream)
    libc.fclose(stream)


def through_a_map(a, b):
    with a.open("r+b") as file:
        if a.stat().st_size:
            with mmap.mmap(file.fileno(), 0) as memory:
                memory[0] = ord("M")


def append(a, b):
    with a.open("a") as file:
        file.write(" and more")


def replace_atomically(a, b):
    a.with_name("partial").write_text("saved")
    a.with_name("partial").replace(a)


def from_a_descriptor(a, b):
    folder = os.open(a.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.close(os.open(a.name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644, dir_fd=folder))
    finally:
        os.close(folder)


def through_proc(a, b):
    with a.open("rb") as file:
        target = Path(f"/proc/self/fd/{file.fileno()}").resolve()
    target.write_text("by its descriptor")


def into_a_database(a, b):
    with sqlite3.connect(a.with_name("metrics.db")) as database:
        database.execute("create table if not exists loss(step)")
    database.close()
    a.with_name("metrics.db").unlink()


def listen(a, b):
    with socket.socket(socket.AF_UNIX) as server:
        previous = Path.cwd()
        os.chdir(a.parent)
        try:
            server.bind(a.name)
        finally:
            os.chdir(previous)


def in_a_daemon(a, b):
    done, end = os.pipe()
    if not (child := os.fork()):
        os.setsid()
        if not os.fork():
            shell('echo detached > "$1"', a)
        os._exit(0)
    os.close(end)
    os.waitpid(child, 0)
    os.read(done, 1)
    os.close(done)


def link_and_drop(a, b):
    """In the view, a second name of an old file is a copy, which later changes of the first do not reach."""
    b.hardlink_to(a)
    b.replace(spare := b.with_name("linked"))
    try:
        return spare.is_symlink() or spare.is_socket() or spare.read_bytes()
    finally:
        spare.unlink()


CHANGES = {
    "write": lambda a, b: a.write_text("overwritten"),
    "append": append,
    "create": lambda a, b: a.open("x").close(),
    "truncate": lambda a, b: os.truncate(a, 3),
    "map": through_a_map,
    "unlink": lambda a, b: a.unlink(),
    "rmdir": lambda a, b: a.rmdir(),
    "rmtree": lambda a, b: shutil.rmtree(a),
    "makedirs": lambda a, b: a.mkdir(parents=True, exist_ok=True),
    "rename": lambda a, b: a.rename(b) and None,
    "replace": replace_atomically,
    "symlink": lambda a, b: a.symlink_to("log.txt"),
    "link": link_and_drop,
    "chmod": lambda a, b: a.chmod(0o750),
    "utime": lambda a, b: os.utime(a, (1, 1)) or a.stat().st_mtime,
    "access": lambda a, b: os.access(a, os.W_OK),
    "descriptor": from_a_descriptor,
    "proc": through_proc,
    "sqlite": into_a_database,
    "socket": listen,
    "daemon": in_a_daemon,
    "C write": write_in_c,
    "C rename": lambda a, b: in_c("rename", a, b),
    "C remove": lambda a, b: in_c("remove", a),
    "C creat": lambda a, b: in_c("creat", a, 0o644),
    "shell >": lambda a, b: shell('echo shell > "$1"', a),
    "shell cd": lambda a, b: shell('cd "$1" && echo inside >> here.txt && cat here.txt', a),
    "rm -rf": lambda a, b: shell('rm -rf "$1"', a),
    "mv": lambda a, b: shell('mv "$1" "$2"', a, b),
    "cp -a": lambda a, b: a not in b.parents and a != b and shell('cp -a "$1" "$2"', a, b),
    "sed -i": lambda a, b: shell('sed -i s/week/day/ "$1"', a),
    "tar": lambda a, b: shell('tar c -C "$1" . | cat > "$2" && tar xf "$2" -C "$1"; rm -f "$2"', a, b.with_name("t")),
    "find": lambda a, b: shell('find "$1" -name "*.pt" -delete', a),
}


def change(generator, roots):
    name = generator.choice(list(CHANGES))
    places = [(generator.randrange(len(roots)), generator.choice((*FOLDERS, *FILES, *NEW, "latest", "best.pt")))]
    places.append((generator.randrange(len(roots)), generator.choice((*FOLDERS, *FILES, *NEW))))
    try:
        outcome = CHANGES[name](*(roots[number] / path for number, path in places))
    except OSError as error:
        outcome = errno.errorcode.get(error.errno, "error")
    except sqlite3.Error:
        outcome = "error"
    state = hashlib.sha256(repr([snapshot(root) for root in roots]).encode()).hexdigest()[:8]
    print(name, places, outcome, state, flush=True)


def train(generator, roots):
    import torch

    weight = torch.nn.Parameter(torch.randn(1, 2, 16, 8))
    optimizer = torch.optim.SGD([weight], lr=1e-3)
    while True:
        torch.nn.functional.scaled_dot_product_attention(weight, weight, weight).sum().backward()
        optimizer.step()
        change(generator, roots)
        time.sleep(0.001)


if __name__ == "__main__":
    seed, count, *folders = (word for word in sys.argv[1:] if word != "--train")
    generator, roots = random.Random(int(seed)), list(map(Path, folders))
    for _ in range(int(count)):
        change(generator, roots)
    if "--train" in sys.argv:
        train(generator, roots)
