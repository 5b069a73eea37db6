"""Real training: resuming, checkpoints, transformers' weights, clips."""

import csv
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

from attnbench.config.schema import TrainSettings
from attnbench.errors import InputError
from attnbench.fit import checkpoint
from attnbench.fit.pretrained import load_gpt2, load_t5
from attnbench.fit.train import learning_rate
from attnbench.processes.messages import Task
from attnbench.report.flat import as_csv
from attnbench.report.html.page import render
from attnbench.results.store import load
from attnbench.runner.state import RunState
from tests.helpers import ROOT, TINY, Unwatched, tiny_fit, workload_of

pytestmark = pytest.mark.slow

OWN = ROOT / "tests/workloads/own_models.py"
FORMAT_1 = Path(__file__).with_name("checkpoint-1.pt")
DROPOUT = {"name": "gpt2", "preset": "tiny", "layers": 1, "dropout": 0.1}


def logged(folder):
    with (folder / "training/metrics.csv").open() as file:
        return [(row["step"], row["lr"], row["loss"], row["validation_loss"]) for row in csv.DictReader(file)]


def weights(folder):
    return checkpoint.load(folder / "training/checkpoint.pt")["model"]


# Holds the training at its first report until the interruption has arrived.
WAITS = """
import pathlib
from attnbench.fit.train import Fitting
report = Fitting._report
if pathlib.Path(__file__).with_name("wait").exists():
    Fitting._report = lambda self: (report(self), self.connection.poll(60))
"""


class Interrupting(Unwatched):
    """Presses Ctrl-C at the first report."""

    pressed = False

    def reached(self, cell, step, outcome):
        if not self.pressed:
            self.pressed = True
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    "config",
    [
        {"model": DROPOUT, "data": {"name": "text", "batch_size": 2, "seq_len": 64, "batching": "packed"}},
        {"model": {"name": "performer", "preset": "tiny", "redraw_interval": 3}, "attention": "linear_chunked"},
        pytest.param({"model": f"{OWN}:Lit"}, marks=pytest.mark.extended),
        pytest.param(
            {"model": f"{OWN}:Perceiver", "data": {"name": f"{OWN}:signals", "batch_size": 64}},
            marks=pytest.mark.extended,
        ),
        {"model": DROPOUT, "devices": 2},
    ],
    ids=["dropout", "redrawn features", "own optimizer", "own data", "two ranks"],
)
def test_a_resumed_run_gives_the_losses_of_an_unbroken_one(config, tmp_path):
    config = config | {"train": {"steps": 24, "accumulate": 2, "validate_every": 15, "checkpoint_every": 7}}
    (tmp_path / "waits.py").write_text(WAITS)
    config["plugins"] = [tmp_path / "waits.py"]
    tiny_fit(tmp_path / "whole", **config)
    (tmp_path / "wait").touch()
    with pytest.raises(KeyboardInterrupt):
        tiny_fit(tmp_path / "broken", Interrupting(), **config)
    (tmp_path / "wait").unlink()
    assert (
        1
        <= len(logged(tmp_path / "broken"))
        == checkpoint.load(tmp_path / "broken/training/checkpoint.pt")["step"]
        < 24
    )
    (cell,) = tiny_fit(tmp_path / "broken", **config).cells
    assert (cell.status, cell.fit.steps) == ("ok", 24)
    assert logged(tmp_path / "broken") == logged(tmp_path / "whole")
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0, atol=0)


KILLER = """
import os, pathlib, signal, torch
real, marker = torch.save, pathlib.Path(__file__).with_name("killed")
def save(contents, stream):
    if contents["step"] == 10 and not marker.exists():
        marker.touch()
        stream.write(b"half a checkpoint")
        stream.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    real(contents, stream)
torch.save = save
"""


def test_a_kill_during_a_checkpoint_leaves_the_one_before(tmp_path):
    (tmp_path / "killer.py").write_text(KILLER)
    config = {"model": DROPOUT, "train": {"steps": 12, "checkpoint_every": 5}, "plugins": [tmp_path / "killer.py"]}
    assert tiny_fit(tmp_path / "killed-run", **config).cells[0].status == "crashed"
    assert checkpoint.load(tmp_path / "killed-run/training/checkpoint.pt")["step"] == 5
    assert tiny_fit(tmp_path / "killed-run", **config).cells[0].status == "ok"
    tiny_fit(tmp_path / "whole", **config)
    assert logged(tmp_path / "killed-run") == logged(tmp_path / "whole")


@pytest.mark.extended
def test_a_sweep_gives_curves_and_its_checkpoints_open_under_another_backend(tmp_path):
    results = tiny_fit(tmp_path / "a", train={"steps": 30, "lr": 3e-3}, sweep={"attention": ["sdpa", "naive"]})
    first, second = ([point.loss for point in cell.fit.curve] for cell in results.cells)
    assert first == pytest.approx(second, rel=1e-3)
    assert first[-1] < results.cells[0].fit.curve[0].loss - 0.2
    assert "Loss over seconds of training" in render([results])
    folder = tmp_path / "a/training" / results.cells[0].id
    assert b"validation_loss" in next(folder.glob("tensorboard/events*")).read_bytes()
    train = {"steps": 32, "resume": folder / "checkpoint.pt"}
    (cell,) = tiny_fit(tmp_path / "b", train=train, attention="sdpa_math", compile="aot_eager").cells
    assert [point.loss for point in cell.fit.curve[:30]] == first
    assert cell.fit.curve[-1].loss < first[0] - 0.2
    with pytest.raises(InputError, match=r"train\.init: it holds another model: blocks\.1"):
        tiny_fit(tmp_path / "c", model=DROPOUT, train={"init": folder / "checkpoint.pt"})


@pytest.mark.extended
def test_a_checkpoint_says_how_its_settings_differ(tmp_path):
    model, source = TINY["model"], tmp_path / "a/training/checkpoint.pt"
    tiny_fit(tmp_path / "a", train={"steps": 2})

    def notes(name, start="resume", **config):
        (cell,) = tiny_fit(tmp_path / name, **config, train={"steps": 3, start: source}).cells
        return [note for note in cell.notes if note.startswith("train.")]

    assert notes("same", model=model | {"kv_heads": 2}, attention="naive") == []
    assert notes("rows", data={"batch_size": 1, "seq_len": 64}) == [
        "train.resume: the steps up to 2 had data.batch_size=2."
    ]
    assert notes("tuned", "init", model=model | {"window": 8}) == [
        "train.init: these weights were trained with model.window=null."
    ]
    with pytest.raises(InputError, match=r"train\.resume: it was trained with model\.heads=2\. "):
        notes("heads", model=model | {"heads": 4})
    with pytest.raises(InputError, match=r"positions\.weight .* It has data\.seq_len=64"):
        notes("long", "init", data={"batch_size": 1, "seq_len": 1100})


@pytest.mark.extended
def test_cells_that_differ_only_in_their_backend_try_their_start_once(tmp_path, monkeypatch):
    tiny_fit(tmp_path / "a", train={"steps": 2})
    jobs, start = [], RunState.start
    monkeypatch.setattr(RunState, "start", lambda run, job, log=None: jobs.append(job) or start(run, job, log))
    sweep = {"attention": ["sdpa", "flex"], "train.lr": [3e-4, 1e-3]}  # flex never trains on CPU
    train = {"steps": 3, "resume": tmp_path / "a/training/checkpoint.pt"}
    cells = tiny_fit(tmp_path / "b", train=train, sweep=sweep).cells
    assert sum(job.task == Task.WEIGHTS for job in jobs) == 2
    noted = [(cell.config.attention, cell.config.train.lr) for cell in cells if "train.lr" in " ".join(cell.notes)]
    assert sorted(noted) == [("flex", 1e-3), ("sdpa", 1e-3)]


@pytest.mark.extended
def test_an_interrupted_fit_keeps_its_notes_and_no_longer_needs_its_source(tmp_path):
    source = tmp_path / "a/training/checkpoint.pt"
    tiny_fit(tmp_path / "a", train={"steps": 2})
    (tmp_path / "waits.py").write_text(WAITS)
    (tmp_path / "wait").touch()
    train = {"steps": 8, "checkpoint_every": 4, "lr": 1e-3, "resume": source}
    config = {"train": train, "plugins": [tmp_path / "waits.py"]}
    with pytest.raises(KeyboardInterrupt):
        tiny_fit(tmp_path / "b", Interrupting(), **config)
    (tmp_path / "wait").unlink()
    source.unlink()
    (cell,) = tiny_fit(tmp_path / "b", **config).cells
    assert (cell.status, cell.fit.steps) == ("ok", 8)
    assert "train.resume: the steps up to 2 had train.lr=0.0003." in cell.notes
    with pytest.raises(InputError, match=r"train\.resume: cannot read .*checkpoint\.pt"):
        tiny_fit(tmp_path / "c", **config)
    with pytest.raises(InputError, match=r"train\.resume: .* is a folder"):
        tiny_fit(tmp_path / "c", train={"resume": tmp_path / "b"})


@pytest.mark.extended
def test_a_fit_names_the_keys_that_it_does_not_use_and_its_csv_has_the_losses(tmp_path):
    said, progress = [], Unwatched()
    progress.note = said.append
    results = tiny_fit(tmp_path, progress, train={"steps": 3}, measure={"budget": 1, "timeout": 500})
    assert "Only `run` uses measure.budget." in said
    (row,) = csv.DictReader(as_csv([results]).splitlines())
    step, _, loss, validation = logged(tmp_path)[-1]
    assert [float(row[key]) for key in ("steps", "loss", "validation_loss")] == pytest.approx(
        [float(step), float(loss), float(validation)]
    )


def test_an_export_has_its_tokenizer_and_that_ones_end_token(tmp_path):
    words = Tokenizer(WordLevel({"<end>": 0, "a": 1, "b": 2}, unk_token="<end>"))
    words.pre_tokenizer = Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(tmp_path / "words")
    (tmp_path / "a.txt").write_text("a b " * 200)
    data = {"name": "text", "path": tmp_path / "a.txt", "tokenizer": str(tmp_path / "words"), "seq_len": 16}
    tiny_fit(tmp_path / "run", data=data, train={"steps": 1, "export": True})
    exported = tmp_path / "run/training/transformers"
    model = transformers.GPT2LMHeadModel.from_pretrained(exported)
    assert (model.config.eos_token_id, model.generation_config.eos_token_id) == (0, 0)
    assert transformers.AutoTokenizer.from_pretrained(exported).encode("b a <end>") == [2, 1, 0]


@pytest.mark.parametrize("name", ["gpt2", "video"])
def test_a_loss_of_bf16_weights_is_not_rounded_to_bf16(name, tmp_path):
    workload = workload_of(
        tmp_path, model={"name": name, "preset": "tiny"}, data={"batch_size": 2}, precision="bf16-true"
    )
    loss = workload.loss(workload.arguments(workload.batches(0)[0]))
    assert loss.item() != loss.bfloat16().item()


def test_a_checkpoint_of_format_1_still_opens(tmp_path):
    model = {"name": "gpt2", "layers": 1, "heads": 1, "width": 4, "vocab": 16}
    train = {"steps": 5, "resume": FORMAT_1}
    (cell,) = tiny_fit(tmp_path, model=model, train=train).cells
    assert [point.step for point in cell.fit.validation] == [3, 5]


def test_loading_runs_no_code_and_a_newer_format_is_refused(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"attnbench_format": 1, "model": Payload()}, tmp_path / "a.pt", pickle_module=pickle)
    with pytest.raises(InputError, match="more than tensors and plain values"):
        checkpoint.load(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()
    torch.save({"attnbench_format": 2}, tmp_path / "b.pt")
    with pytest.raises(InputError, match="has format 2"):
        checkpoint.load(tmp_path / "b.pt")


def test_a_lightning_modules_own_schedule_is_kept_or_refused(tmp_path):
    def fit(interval, **train):
        model = {"name": f"{OWN}:Scheduled", "args": {"interval": interval}}
        return tiny_fit(tmp_path / f"{interval}{len(train)}", model=model, train={"steps": 4} | train)

    fit("step")
    assert [float(row[1]) for row in logged(tmp_path / "step0")] == pytest.approx([0.1, 0.075, 0.05, 0.025])
    with pytest.raises(InputError, match="its scheduler would never step"):
        fit("epoch")
    with pytest.raises(InputError, match=r"train\.warmup: the LightningModule makes its own"):
        fit("step", warmup=1)


@pytest.mark.extended
def test_a_finished_checkpoint_can_be_resumed_without_a_step(tmp_path):
    (first,) = tiny_fit(tmp_path / "a", train={"steps": 3}).cells
    (again,) = tiny_fit(tmp_path / "b", train={"steps": 3, "resume": tmp_path / "a/training/checkpoint.pt"}).cells
    assert (again.status, again.fit) == ("ok", first.fit)
    assert ["Nothing was trained" in " ".join(cell.notes) for cell in (first, again)] == [False, True]


def test_the_schedule():
    settings = TrainSettings(lr=1.0, steps=110, warmup=10)
    assert [learning_rate(step, settings) for step in (1, 10, 60, 110)] == pytest.approx([0.1, 1, 0.55, 0.1])


def test_validation_data_is_not_trained_on(tmp_path):
    np.arange(2000, dtype="<u2").tofile(tmp_path / "tokens.bin")
    data = {"name": "text", "path": tmp_path / "tokens.bin", "seq_len": 16, "batch_size": 500}
    workload = workload_of(tmp_path, model={"name": "gpt2", "preset": "tiny", "vocab": 2000}, data=data)
    train, held_out = (workload.batches(0, split)[0].tensors for split in ("train", "validation"))
    assert train["labels"].max() < 1900 <= held_out["input_ids"].min()


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_it_starts_from_and_exports_to_transformers(name, tmp_path):
    model = {"name": name, "preset": "tiny", "vocab": 300} | ({"activation": "gated_gelu"} if name == "t5" else {})
    (trained,) = tiny_fit(tmp_path / "a", model=model, train={"steps": 5, "lr": 1e-2, "export": True}).cells
    exported, ids = tmp_path / "a/training/transformers", torch.randint(300, (2, 30))
    ours = workload_of(tmp_path, model=model).module
    ours.load_state_dict(weights(tmp_path / "a"))
    if name == "gpt2":
        torch.testing.assert_close(transformers.GPT2LMHeadModel.from_pretrained(exported)(ids).logits, ours.logits(ids))
    else:
        torch.testing.assert_close(transformers.T5EncoderModel.from_pretrained(exported)(ids)[0], ours.encode(ids))
    assert (load_gpt2 if name == "gpt2" else load_t5)(exported).settings.layers == 2
    (again,) = tiny_fit(tmp_path / "b", model=model, train={"steps": 1, "lr": 1e-12, "init": exported}).cells
    assert again.fit.validation[0].loss == pytest.approx(trained.fit.validation[0].loss, rel=1e-5)
    with pytest.raises(InputError, match=r"train\.init: .* needs model\.layers=2"):
        tiny_fit(tmp_path / "c", model=model | {"layers": 1}, train={"init": exported})


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"export": True}, r"train\.export: transformers has no model like this"),
        ({"init": FORMAT_1}, r"train\.init: it holds another model"),
        ({"resume": FORMAT_1}, r"train\.resume: it holds another model"),
    ],
    ids=["export", "init", "resume"],
)
def test_a_bad_start_or_export_is_refused_before_the_check_and_leaves_the_folder_free(train, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tiny_fit(tmp_path / "run", model=DROPOUT | {"window": 8}, train=train)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("theirs", "seq_len", "note"),
    [(32, 32, None), (32, 64, "the other 32 start untrained"), (2048, 64, "keeps the first 1024")],
)
@pytest.mark.extended
def test_positions_that_do_not_carry_over_from_transformers_are_named(theirs, seq_len, note, tmp_path):
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 16, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, n_positions=theirs)).save_pretrained(tmp_path / "hf")
    model = {"name": "gpt2", "layers": 1, "heads": 1, "width": 8, "vocab": 16}
    train = {"steps": 1, "init": tmp_path / "hf"}
    (cell,) = tiny_fit(tmp_path / "run", model=model, data={"batch_size": 1, "seq_len": seq_len}, train=train).cells
    assert [note in each for each in cell.notes if each.startswith("train.init")] == ([True] if note else [])


def write_clip(file, colour):
    av = pytest.importorskip("av")
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(file, "w") as container:
        stream = container.add_stream("mpeg4", rate=8, width=48, height=32)
        for _ in range(6):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 48, 3), colour, np.uint8))))
        container.mux(stream.encode())


@pytest.mark.extended
def test_the_video_model_learns_a_folder_of_clips(tmp_path):
    for label, name in enumerate(("red", "green", "blue")):
        for number in range(3):
            write_clip(tmp_path / "clips" / name / f"{number}.mp4", np.roll([200, 20 * number, 30], label))
    model = {"name": "video", "preset": "tiny", "layers": 1, "grid": [2, 3, 3], "kernel_size": 2}
    config = {"model": model, "data": {"name": "clips", "path": tmp_path / "clips", "batch_size": 3}}
    (cell,) = tiny_fit(tmp_path / "run", **config, train={"steps": 40, "lr": 1e-3, "validation_batches": 1}).cells
    assert (cell.config.model.classes, cell.fit.validation[-1].loss < 0.5) == (3, True)
    (tmp_path / "clips/red/0.mp4").write_text("no video")
    with pytest.raises(InputError, match=r"cannot decode .*red/0\.mp4"):
        tiny_fit(tmp_path / "again", **config)


@pytest.mark.extended
def test_two_torchrun_agents_on_loopback(tmp_path):
    from lightning.fabric.plugins.environments.lightning import find_free_network_port

    fit = ["-m", "attnbench", "fit", "quickstart", "attention=sdpa", "device=cpu", "data.seq_len=32", "--out", tmp_path]
    nodes = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={find_free_network_port()}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *nodes]
    agents = [subprocess.Popen([*torchrun, f"--node-rank={n}", *fit, "train.steps=4"], cwd=ROOT) for n in (0, 1)]
    try:
        assert [agent.wait(240) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.send_signal(signal.SIGTERM)
    (trial,) = load(tmp_path).cells[0].trials
    assert load(tmp_path).command.endswith(" devices=1")  # on each node
    assert (trial.ranks, trial.tokens / len(trial.step_ms)) == (2, 2 * 32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config", [{"strategy": "fsdp"}, {"precision": "fp16"}, {"compile": "reduce-overhead"}], ids=str
)
def test_training_and_resuming_on_a_gpu(config, tmp_path):
    config = config | {"device": "cuda", "train": {"steps": 30, "lr": 3e-3, "export": True}}
    (cell,) = tiny_fit(tmp_path / "a", **config).cells
    assert (cell.status, cell.reason) == ("ok", None)
    assert cell.fit.validation[-1].loss < cell.fit.curve[0].loss - 0.2
    (later,) = tiny_fit(
        tmp_path / "b", **config | {"train": {"steps": 33, "resume": tmp_path / "a/training/checkpoint.pt"}}
    ).cells
    assert (later.status, later.reason) == ("ok", None)
    assert later.fit.validation[-1].loss == pytest.approx(cell.fit.validation[-1].loss, abs=0.1)
