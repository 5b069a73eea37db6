"""`script.may_write`, the caches, temporary files, and a real training at the same time."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.protection.helpers import succeeded, wait_for, with_both
from tests.script.helpers import processes_with

HUB = "huggingface/hub/models--someone--gpt"


@with_both
def test_may_write_is_really_written_in_every_way_and_nothing_beside_it(place):
    code = """
shutil.rmtree('out'); os.mkdir('out'); Path('out/last.pt').write_text('again')
Path('partial').write_text('replaced'); os.replace('partial', 'log.txt')
os.mkdir('building'); Path('building/0').write_text('shard')
os.makedirs('made/here'); os.rename('building', 'made/here/tokens')
open('fresh.txt', 'x').write('fresh'); os.remove("a b's, c.bin"); open('beside.txt', 'w')
"""
    allowed = ["out", "log.txt", "made/here/tokens", "fresh.txt", "a b's, c.bin"]
    succeeded(place.start(code, may_write=allowed))
    files = {str(path): path.read_text() for path in Path().rglob("*") if path.is_file() and not path.is_symlink()}
    assert files == {"out/last.pt": "again", "log.txt": "replaced", "made/here/tokens/0": "shard", "fresh.txt": "fresh"}


@with_both
def test_only_a_caches_own_entries_are_kept(place, monkeypatch):
    for name in ("HF_HOME", "HF_DATASETS_CACHE", "TRITON_CACHE_DIR", "TORCH_HOME"):
        monkeypatch.setenv(name, str(place.elsewhere))
    kept = ["hub/models--a--b/blobs/1", "wiki/default/0.0.0/abc/train.arrow", f"{'A' * 52}/kernel.cubin"]
    names = [place.elsewhere / name for name in (*kept, "out/new.pt")] + [place.home / ".cache/nanochat/last.pt"]
    before = place.snapshot()
    succeeded(place.start(f"for x in map(Path, {list(map(str, names))}): x.parent.mkdir(0o777, True, True); x.touch()"))
    assert [name.exists() for name in names] == [True, True, True, False, False]
    place.start(f"open({str(place.elsewhere / 'out/last.pt')!r}, 'w')")
    assert {path: state for path, state in place.snapshot().items() if path in before} == before


@with_both
def test_a_cache_entry_that_a_start_is_cut_off_in_is_not_left(place):
    old, new, whole = (place.home / ".cache" / f"{HUB}{name}" for name in ("-old", "-new", "-whole"))
    old.mkdir(parents=True)
    (old / "1").write_text("downloaded last week")
    code = f"""
for folder in map(Path, {[str(whole), str(new)]}): folder.mkdir(); (folder / '1').write_text('whole')
halves = [open(f'{{folder}}/2', 'w') for folder in {[str(old), str(new)]}]
print('ready'); time.sleep(600)
"""
    with subprocess.Popen(place.starter(code)) as start:
        wait_for(lambda: (place.run / "log").exists() and "ready" in (place.run / "log").read_text())
        start.kill()
    wait_for(lambda: not new.exists() and not (old / "2").exists())
    assert (os.listdir(old), os.listdir(whole)) == (["1"], ["1"])


@with_both
def test_temporary_files_and_shared_memory_work_and_are_gone_afterwards(place):
    name = f"/dev/shm/{place.root.name}"
    code = f"""
import multiprocessing
tempfile.mkstemp(); Path(tempfile.mkdtemp(), 'x').touch(); tempfile.TemporaryFile(dir='out').write(b'x')
Path({name!r}).write_text('shared'); os.system('cat {name}')
with multiprocessing.Manager() as manager, multiprocessing.Pool(1) as pool: print(pool.apply(len, [manager.list('ab')]))
"""
    assert succeeded(place.start_unharmed(code)) == "shared2\n"
    assert not Path(name).exists()


@with_both
def test_a_real_training_in_the_same_folder_loses_nothing(place):
    code = """
os.mkdir('logs'); Path('logs/ranking').touch()
for name in ('out/best.pt', 'out/renamed.pt', 'out/open.log', 'out/only-ranking.pt'): Path(name).write_text('ranking')
print('ready')
while not os.path.exists('go/on'): time.sleep(0.01)
"""
    Path("go").mkdir()
    with subprocess.Popen(place.starter(code), stdout=subprocess.DEVNULL) as start:
        wait_for(lambda: (place.run / "log").exists() and "ready" in (place.run / "log").read_text())
        Path("logs").mkdir(exist_ok=True)
        real = ["logs/real", "out/best.pt", "out/last.pt", "out/step-3.pt", "out/partial"]
        for name in real:
            Path(name).write_text("real")
        Path(real.pop()).replace("out/renamed.pt")
        with Path("out/open.log").open("w") as log:
            Path("go/on").touch()
            assert start.wait() == 0
            log.write("real")
    assert {Path(name).read_text() for name in (*real, "out/renamed.pt", "out/open.log")} == {"real"}
    assert not Path("logs/ranking").exists()
    assert not Path("out/only-ranking.pt").exists()


@with_both
def test_the_bytecode_of_the_scripts_own_files_is_neither_kept_nor_a_reason_to_stop(place, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.delenv("PYTHONPYCACHEPREFIX", raising=False)
    Path("model.py").write_text("SIZE = 1")
    subprocess.run([sys.executable, "-c", "import model"], check=True)
    Path("model.py").write_text("SIZE = 22")
    assert succeeded(place.start_unharmed("import model; print(model.SIZE)")) == "22\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_attnbench(place, number):
    orphan = "import os, time; os.fork() and os._exit(0); time.sleep(600)"
    code = (
        f"subprocess.run([sys.executable, '-c', {orphan!r}, 'orphan-' + {place.root.name!r}], start_new_session=True)"
    )
    with subprocess.Popen(place.starter(f"{code}; time.sleep(600)"), stderr=subprocess.DEVNULL) as attnbench:
        wait_for(lambda: processes_with(f"orphan-{place.root.name}"))
        assert len(place.processes()) >= 4  # attnbench, the keeper, the script and the orphan
        attnbench.send_signal(number)
    wait_for(lambda: not place.processes())


@pytest.mark.slow
@pytest.mark.parametrize(
    "saves", ["before", *(pytest.param(x, marks=pytest.mark.extended) for x in ("after", "untrained", "pickled"))]
)
def test_a_checkpoint_of_the_first_step_is_not_taken_for_preprocessing(place, saves):
    """Allowed to stay, it could be resumed. This attention is written out, so no call of it shows the training."""
    Path("train.py").write_text(
        "import os, sys, time, torch\n"
        "os.path.exists('saved') or os.mkdir('saved')\n"
        "x, model = torch.randn(1, 2, 16, 8), torch.nn.Linear(8, 8)\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)\n"
        "def loss(q): return ((q @ q.mT).softmax(-1) @ q).sum()\n"
        "def save(take=model.state_dict): time.sleep(2.1); torch.save(take(), 'saved/model.pt')\n"
        "if sys.argv[1] == 'untrained': save()\n"
        "if sys.argv[1] == 'pickled': save(lambda: model)\n"
        "if sys.argv[1] == 'before': loss(model(x)); save()\n"
        "for step in range(10**6):\n"
        "    loss(x @ model.weight).backward(); time.sleep(0.01); optimizer.step()\n"
        "    if sys.argv[1] == 'after' and not step: save()\n"
    )
    done = place.rank(sys.executable, "train.py", saves, keys=["attention=as_is"])
    assert (done.returncode, "may_write" in done.stdout) == (0, False)


@pytest.mark.slow
@pytest.mark.extended
def test_costly_preprocessing_is_named_with_the_path_that_keeps_it(place):
    Path("train.py").write_text(
        "import os, time\n"
        "if not os.path.exists('logs'): os.mkdir('logs')\n"
        "resumes = os.path.exists('model.pt')\n"
        "if not os.path.exists('cache/tokens.txt'):\n"
        "    time.sleep(2.1); os.makedirs('cache', exist_ok=True)\n"
        "    open('cache/tokens.txt', 'w').write('1 2'); print('tokenized')\n"
        "import torch\n"
        "open('logs/config.json', 'w').write('{}')\n"
        "weight = torch.nn.Parameter(torch.randn(1, 2, 16, 8)); optimizer = torch.optim.SGD([weight], lr=1e-3)\n"
        "while True:\n"
        "    torch.nn.functional.scaled_dot_product_attention(weight, weight, weight).sum().backward()\n"
        "    time.sleep(0.01); torch.save(weight, 'model.pt'); optimizer.step()\n"
    )
    said = " ".join(place.rank(sys.executable, "train.py").stdout.split())
    assert (said.count("Every start of the script spends"), Path("cache").exists()) == (1, False)
    assert "script.may_write=cache/tokens.txt " in said
    place.run = place.run / "again"
    done = place.rank(sys.executable, "train.py", keys=["attention=as_is", "script.may_write=cache/tokens.txt"])
    assert "Every start" not in done.stdout
    assert (place.run / "ranking/logs/script-1.log").read_text().count("tokenized") == 1
    assert Path("cache/tokens.txt").read_text() == "1 2"
