"""The stages of a script's search, and its two answers, on made-up speeds."""

import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from attnbench.changes import Changes
from attnbench.cli.execute import _changes_in, _winner
from attnbench.errors import InputError
from attnbench.processes.messages import AttentionAlone, Recorded
from attnbench.report.advice import answers, run_notes
from attnbench.report.labels import cell_label
from attnbench.report.sheets import sheets
from attnbench.results import store
from attnbench.results.ranking import is_finished, next_round
from attnbench.results.record import Check, Compile, Habits, Profile, WrittenOut
from attnbench.results.summary import summarise
from attnbench.runner import search
from attnbench.runner.scripts import ScriptLauncher
from attnbench.runner.search_rows import backends_in_bf16
from tests.results.made_up import add_trial, planned

COMMAND = [sys.executable, "train.py"]
FP32 = {"device": "cuda", "compile": "eager", "precision": "32-true", "tf32": False, "fused_optimizer": False}
GAINS = {
    **{"sdpa attention": 1.2, "flash_attn_3 attention": 1.25, "bf16": 2.5, "TF32": 2, "fused Adam": 1.05},
    **{"torch.compile": 1.5, "torch.compile of each block": 1.4, "torch.compile with CUDA graphs": 3},
}


class World:
    """Stands for the run and its scheduler. A row's speed is the product of its changes' gains."""

    out_of_time = False

    def __init__(self, monkeypatch, gains=None, *, busy=1.0, uneven=False, has_room=False, **habits):
        self.gains, self.busy, self.timed = GAINS | (gains or {}), busy, []
        self.has_room, self.waves = has_room, []
        self.reads_masks, self.with_breaks = None, 1  # a backend, and what is left of its speed once compiled
        self.fragile_in_bf16, self.checked = (), []
        self.results = planned({"script": {"command": COMMAND}}, backends=["sdpa"])
        as_is, *backends = self.results.cells
        self.results.cells = [as_is]
        self.script = ScriptLauncher(self, "script-1", [as_is])
        self.script.recorded = Recorded(
            **dict.fromkeys(["torch", "gpus", "distributed", "gpu_bytes", "tuned_compile", "calls_change"], False),
            **{"step_ms": 100, "training_began": 0, "shapes_change": uneven, "bf16_is_quicker": True},
            only_new_shapes=uneven,
            habits=Habits(**FP32 | {"why_no_model": None, "compiles_its_model": "compile" in habits} | habits),
            written_out=[WrittenOut(where="train.py:79", last_line=83, call="F.scaled_dot_product_attention(q, k, v)")],
            why_no_call=None,
        )
        self.script._describe(as_is)
        self.script.add(backends[0].model_copy(update={"check": as_is.check.model_copy()}))
        self.script.in_bf16 = backends_in_bf16(self.script.cells, self.script.recorded, Path.cwd())
        in_bf16 = {x.id: {"sdpa": 2, "flash_attn_3": 1}.get(x.config.attention, 9) for x in self.script.in_bf16}
        ms = {as_is.id: 30, backends[0].id: 10} | in_bf16
        self.script.times_alone = {own: AttentionAlone(each, 1, frozenset()) for own, each in ms.items()}
        monkeypatch.setattr("attnbench.runner.scripts.prepare_cells", self._check)

    folder = SimpleNamespace(cache=Path(), logs=Path())
    search = property(lambda self: search.Search(self.script, self, Path.cwd()))

    def _check(self, run, cells, recording):
        for cell in cells:
            is_fragile = cell.lowers_precision and cell.config.attention in self.fragile_in_bf16
            cell.check = Check(operator=0.1, model=0.1, fragile=["its dropout is odd"] * is_fragile)
            self.checked.append(cell.config.attention)
            cell.remarks = ["mask as pattern"] if cell.config.attention == self.reads_masks else []

    def can_start_two(self, launcher):
        return self.has_room

    def add(self, *_):
        pass

    stage = add

    def save(self):
        summarise(self.results)

    def time(self, cells, title=None):
        if title:
            starts = self.script.split([SimpleNamespace(id=cell.id) for cell in cells])
            self.waves.append(list(map(len, starts)))
        for cell in cells:
            gains, speed = [self.gains[words] for words in Changes(cell.config, cell.habits).words_beyond()], 10
            self.timed += [] if cell.trials else [cell_label(cell.config, [])]
            if failure := next((gain for gain in gains if isinstance(gain, str)), None):
                cell.status, cell.reason = failure, "planted"
                continue
            breaks = int(bool(cell.remarks and cell.config.compile.enabled))
            for gain in [*gains, self.with_breaks**breaks]:
                speed *= gain
            add_trial(cell, speed * (1 + len(cell.trials) / 1e4))
            busy = 1 if cell.config.compile.cuda_graphs else self.busy
            cell.profile = Profile(phases_ms=dict.fromkeys(["forward", "optimizer"], busy * 500 / speed), launches=9)
            cell.check.against_as_is = 0.1 if gains else None
            if cell.config.compile.enabled:
                cell.compile = Compile(seconds=37, graph_breaks=breaks, recompiles=0, fullgraph=not breaks)
        self.save()

    def finished(self):
        self.search.go()
        while due := next_round(self.results.cells, 5):
            self.time(due)
        assert is_finished(self.results)
        return self

    @property
    def answer(self):
        return answers(self.results, sheets(self.results))[0]

    def trained_with(self, *arguments):
        return cell_label(_winner(self.results, COMMAND, "runs/train", _changes_in(list(arguments))).config, [])


def test_each_stage_adds_one_change_and_there_are_two_answers(monkeypatch, tmp_path):
    world = World(monkeypatch).finished()
    own, lower = "sdpa, fused Adam, torch.compile", "flash_attn_3, fused Adam, bf16, torch.compile"
    assert world.timed == ["as_is", "sdpa", "sdpa, torch.compile", "flash_attn_3, bf16, torch.compile", own, lower]
    assert world.answer.advice.startswith("Your script can train 4.92× as fast in bf16: 100 → 20.3 ms a step. In fp32")
    assert [(row[0], row[2], row[-1]) for row in world.answer.changes.rows] == [
        ("nothing", "", ""),
        ("sdpa attention at train.py:79", "1.20×", "same gradients"),
        ("+ torch.compile (37 s, no graph break)", "1.80×", "same gradients"),
        ("+ flash_attn_3 attention, bf16", "4.69×", "gradients within bf16's rounding"),
        ("+ fused Adam", "4.92×", "gradients within bf16's rounding"),
        ("in fp32: sdpa attention, fused Adam, torch.compile", "1.89×", "same gradients"),
    ]
    commands = {step.purpose: shlex.split(step.code)[2:-3] for step in world.answer.steps if step.is_command}
    assert commands == {"In fp32, as now": ["runs/made-up"], "In bf16": ["runs/made-up", "precision=bf16-mixed"]}
    assert "model.compile()" in [step.code for step in world.answer.steps]

    store.save(world.results, tmp_path)
    world.results = store.load(tmp_path)
    assert (world.trained_with(), world.trained_with("compile=inductor")) == (own, own)
    assert (world.trained_with("precision=bf16"), world.trained_with("precision=fp32")) == (lower, own)
    assert world.trained_with("compile=eager") == "sdpa"
    assert world.trained_with("train.fused_optimizer=false") == "sdpa, torch.compile"
    for arguments in (["train.tf32=true"], ["attention=flash_attn_3"]):  # the second has a row only in bf16
        with pytest.raises(InputError, match=f"no row with {arguments[0]}"):
            world.trained_with(*arguments)


@pytest.mark.parametrize(
    ("gains", "compiled_rows", "winner"),
    [
        ({"torch.compile": "wrong"}, 1, "sdpa, fused Adam"),
        ({"torch.compile": 1.01}, 1, "sdpa, fused Adam"),
        ({"torch.compile": "compile_failed"}, 5, "sdpa, fused Adam, torch.compile of each block"),
    ],
)
def test_a_change_that_fails_or_gains_nothing_costs_one_row(gains, compiled_rows, winner, monkeypatch):
    world = World(monkeypatch, gains).finished()
    assert (sum("compile" in row for row in world.timed), world.trained_with()) == (compiled_rows, winner)
    assert [len(cell.trials) for cell in world.results.cells if cell.given_up] == [1] * (gains["torch.compile"] == 1.01)
    assert not any("unfinished" in note for note in run_notes(world.results))


@pytest.mark.parametrize(
    ("gains", "waves"),
    [
        ({}, [[2, 2, 1, 2], [1], [1]]),
        ({"torch.compile": "wrong", "torch.compile with CUDA graphs": "wrong"}, [[2, 2, 1, 2], [1], [1, 1]]),
        ({"sdpa attention": 0.5}, [[2, 2, 1, 2], [1], [1], [1]]),
    ],
)
def test_with_room_the_likely_rows_compile_side_by_side_and_the_answer_is_the_same(gains, waves, monkeypatch):
    def rows(world):
        return {(cell.id, cell.builds_on, cell.status, cell.given_up) for cell in world.results.cells}

    in_turn, together = (World(monkeypatch, gains, busy=0.3, has_room=x).finished() for x in (False, True))
    assert (together.waves, rows(together)) == (waves, rows(in_turn))
    assert together.answer.changes.rows == in_turn.answer.changes.rows


def test_where_the_gpu_is_busy_one_wave_is_the_whole_search(monkeypatch):
    world = World(monkeypatch, has_room=True).finished()
    assert (world.waves, world.trained_with()) == ([[2, 2, 1, 2]], "sdpa, fused Adam, torch.compile")
    assert world.trained_with("precision=bf16") == "flash_attn_3, fused Adam, bf16, torch.compile with CUDA graphs"


def test_two_small_gains_that_were_timed_together_are_kept(monkeypatch):
    gains = {"torch.compile with CUDA graphs": 1.5 * 1.015, "fused Adam": 1.015}
    world = World(monkeypatch, gains, has_room=True, precision="bf16-mixed").finished()
    assert (len(world.waves), world.trained_with()) == (1, "sdpa, fused Adam, torch.compile with CUDA graphs")
    assert [row[:3:2] for row in world.answer.changes.rows[-2:]] == [
        ["+ CUDA graphs", "1.83× in one trial"],
        ["+ fused Adam", "1.85×"],
    ]
    assert not world.answer.script.tried_in_vain()


@pytest.mark.parametrize(("optimizer_ms", "trials"), [(1, 3), (27.5, 1)])
def test_fused_adam_that_loses_one_trial_is_timed_again_if_its_kernels_save_time(optimizer_ms, trials, monkeypatch):
    world = World(monkeypatch, {"fused Adam": 0.97}, precision="bf16-mixed")
    time = world.time

    def with_that_profile(cells, title=None):
        time(cells, title)
        for cell in (cell for cell in cells if cell.config.train.fused_optimizer):
            cell.profile.phases_ms["optimizer"] = optimizer_ms

    world.time = with_that_profile
    assert len(world.finished().results.cells[-1].trials) == trials
    assert world.trained_with() == "sdpa, torch.compile"


def test_a_backend_that_the_search_has_left_again_is_no_step_of_the_answer(monkeypatch):
    world = World(monkeypatch, uneven=True, precision="bf16-mixed")
    world.reads_masks, world.with_breaks = "sdpa", 0.75
    steps = [row[0] for row in world.finished().answer.changes.rows]
    assert steps == ["nothing", "torch.compile (37 s, no graph break)", "+ fused Adam"]
    assert world.answer.script.tried_in_vain() == ["sdpa attention with torch.compile"]


def test_fused_attention_that_wins_only_once_it_is_compiled_is_built_on(monkeypatch):
    world = World(monkeypatch, {"sdpa attention": 0.8}, has_room=True).finished()
    assert (len(world.waves), world.trained_with()) == (1, "sdpa, fused Adam, torch.compile")


@pytest.mark.parametrize("has_room", [False, True])
@pytest.mark.parametrize(
    ("backend", "with_breaks", "winner"),
    [
        ("flash_attn_3", 0.8, "sdpa"),
        ("flash_attn_3", 1, "flash_attn_3"),
        ("sdpa", 0.75, "as_is"),
        ("sdpa", 0.9, "sdpa"),
    ],
)
def test_a_backend_that_breaks_the_graph_for_a_mask_must_beat_one_that_does_not(
    backend, with_breaks, winner, has_room, monkeypatch
):
    precision = "bf16-mixed" if backend == "sdpa" else "32-true"
    world = World(monkeypatch, has_room=has_room, uneven=True, precision=precision)
    world.reads_masks, world.with_breaks = backend, with_breaks
    assert world.finished().trained_with("precision=bf16").startswith(f"{winner}, fused Adam")
    assert not has_room or len(world.waves) <= 2  # the second is for the optimizer


@pytest.mark.parametrize(("in_fp32", "eager_rows"), [(1.01, 0), (0.9, 1)])
def test_a_row_that_was_timed_ahead_stays_if_it_is_the_fastest(in_fp32, eager_rows, monkeypatch):
    world = World(monkeypatch, {"torch.compile": in_fp32}, has_room=True).finished()
    assert "CUDA graphs" in world.trained_with("precision=bf16")
    assert world.answer.changes.rows[-2][0] == "+ fused Adam"
    assert world.timed.count("flash_attn_3, bf16") == eager_rows


@pytest.mark.parametrize("has_room", [False, True])
def test_where_the_host_sets_the_pace_bf16_gains_only_with_cuda_graphs_and_tf32_is_not_tried(has_room, monkeypatch):
    world = World(monkeypatch, {"bf16": 0.9, "flash_attn_3 attention": 1.2}, busy=0.3, has_room=has_room)
    world.script.times_alone[world.results.cells[0].id] = AttentionAlone(30, 60, frozenset())
    world.finished()
    assert "flash_attn_3, fused Adam, bf16, torch.compile with CUDA graphs" in world.timed
    assert world.trained_with() == "sdpa, fused Adam, torch.compile with CUDA graphs"
    assert not any("TF32" in row for row in world.timed)
    assert not has_room or world.waves == [[2, 1, 1, 2, 2]]


@pytest.mark.parametrize("has_room", [False, True])
@pytest.mark.parametrize("gain", [1.0, 1.06])
def test_pointwise_convolutions_are_tried_as_matmuls_in_bf16_alone(gain, has_room, monkeypatch):
    option = ", options={'conv_1x1_as_mm': True}"
    gains = {f"torch.compile{option}": 1.5 * gain, f"torch.compile with CUDA graphs{option}": 1.5 * gain}
    world = World(monkeypatch, gains, has_room=has_room, has_pointwise_convolutions=True).finished()
    assert all("bf16" in row for row in world.timed if option in row)
    assert world.trained_with("precision=bf16").endswith(option) == (gain > 1)
    assert any(option in row for row in world.timed)


@pytest.mark.parametrize(
    ("kernel", "launch_ms", "taken"),
    [("flash", 40, "sdpa_flash"), ("varlen", 40, "nested"), ("varlen", 120, "sdpa_flash")],
)
def test_in_bf16_a_backend_that_is_slow_to_launch_needs_its_own_kernels_and_a_longer_step(
    kernel, launch_ms, taken, monkeypatch
):
    world = World(monkeypatch)
    times = {"sdpa_flash": (0.26, 1, frozenset({"flash"})), "nested": (0.25, launch_ms, frozenset({kernel}))}
    for cell in (cell for cell in world.script.in_bf16 if cell.config.attention in times):
        world.script.times_alone[cell.id] = AttentionAlone(*times[cell.config.attention])
    assert next(world.search._backends_for_bf16(world.results.cells[1])) == taken


def with_cudnn_quickest_in_bf16(monkeypatch, gains=None, **more):
    """As for a script with dropout on Hopper, where SDPA takes cuDNN's kernel in bf16."""
    world = World(monkeypatch, {"sdpa_flash attention": 1.15, "sdpa_efficient attention": 1.1} | (gains or {}), **more)
    world.fragile_in_bf16 = ("sdpa", "sdpa_cudnn")
    times = {"sdpa": (1, "cudnn"), "sdpa_cudnn": (0.8, "cudnn"), "sdpa_flash": (1.3, "flash"), "naive": (1.2, "mm")}
    times |= {"sdpa_efficient": (2, "efficient")}
    for cell in world.script.in_bf16:
        del world.script.times_alone[cell.id]
        if alone := times.get(cell.config.attention):
            world.script.times_alone[cell.id] = AttentionAlone(alone[0], 5, frozenset({alone[1]}))
    return world


@pytest.mark.parametrize("has_room", [False, True])
@pytest.mark.parametrize(("reads_masks", "winner"), [(None, "sdpa_flash"), ("sdpa_flash", "sdpa_efficient")])
def test_a_backend_that_is_fragile_in_bf16_is_passed_over_there(reads_masks, winner, has_room, monkeypatch):
    world = with_cudnn_quickest_in_bf16(monkeypatch, has_room=has_room)
    world.reads_masks = reads_masks
    assert world.finished().trained_with("precision=bf16").startswith(f"{winner}, fused Adam, bf16")
    assert world.trained_with() == "sdpa, fused Adam, torch.compile"
    assert all(row.startswith(winner) for row in world.timed if "bf16" in row)
    assert {cell.status for cell in world.results.cells} == {"ok"}
    assert not {"naive", "sdpa_cudnn"} & set(world.checked)
    notes = [note for note in run_notes(world.results) if "fragile" in note]
    assert notes == [f"In bf16 the search prefers {winner}, since sdpa is fragile there: its dropout is odd."]
    assert not has_room or len(world.waves) == 1


@pytest.mark.parametrize("has_room", [False, True])
@pytest.mark.parametrize("others", ["fragile", "crashed"])
def test_a_fragile_backend_serves_for_bf16_if_no_other_can_and_the_answer_says_so(others, has_room, monkeypatch):
    gains = {"sdpa_flash attention": "crashed"} if others == "crashed" else {}
    world = with_cudnn_quickest_in_bf16(monkeypatch, gains, has_room=has_room)
    world.fragile_in_bf16 += ("sdpa_flash", "sdpa_efficient") * (others == "fragile")
    assert world.finished().trained_with("precision=bf16").startswith("sdpa, fused Adam, bf16")
    assert "sdpa is fragile" in world.answer.text


def test_tf32_is_tried_where_bf16_is_wrong_and_is_the_users_choice_too(monkeypatch):
    world = World(monkeypatch, {"bf16": "wrong"}).finished()
    assert sum("bf16" in row for row in world.timed) == 1
    assert "TF32" not in world.trained_with()
    assert "TF32" in world.trained_with("train.tf32=true")
    assert "train.tf32=true" in world.answer.steps[1].code
    with pytest.raises(InputError, match="is wrong: planted"):
        world.trained_with("precision=bf16")


def test_written_out_attention_is_not_compiled_as_another_unfused_formula(monkeypatch):
    world = World(monkeypatch, {"naive attention": 1.3})
    world.script.add(naive := world.search._cell(world.results.cells[0], {"attention": "naive"}))
    naive.builds_on, naive.check = None, Check(operator=0.1, model=0.1)
    assert world.finished().trained_with() == "sdpa, fused Adam, torch.compile"


@pytest.mark.parametrize(("sdpa", "winner"), [(1.2, "sdpa"), ("crashed", "xformers"), ("wrong", "xformers")])
def test_a_backend_that_was_left_out_for_another_gets_a_row_if_that_one_fails_in_the_script(sdpa, winner, monkeypatch):
    world = World(monkeypatch, {"sdpa attention": sdpa, "xformers attention": 1.2})
    as_is, _ = world.script.cells
    twin, slow = (world.search._cell(as_is, {"attention": name}) for name in ("xformers", "flex"))
    world.script._tried_alone = cells = [*world.script.cells, twin, slow]
    for cell in cells[1:]:
        cell.builds_on, cell.by_default = None, True
    times = [(30, "matmul"), (10, "flash"), (10, "flash"), (20, "flex")]
    world.script.times_alone = {
        cell.id: AttentionAlone(ms, 1, frozenset({kernel})) for cell, (ms, kernel) in zip(cells, times, strict=True)
    }
    world.results.left_out = dict.fromkeys(["xformers", "flex"], "sdpa beats it")
    assert world.finished().trained_with() == f"{winner}, fused Adam, torch.compile"
    assert world.results.left_out["flex"].endswith(f"2.0× as long as {winner}")
    assert ("xformers" in world.results.left_out) == (winner == "sdpa")


def test_what_the_script_does_already_gives_no_row(monkeypatch):
    world = World(monkeypatch, compile="inductor", precision="bf16-mixed", fused_optimizer=True).finished()
    assert world.timed == ["as_is", "sdpa"]


@pytest.mark.parametrize("uneven", [False, True])
def test_cuda_graphs_are_tried_where_the_gpu_waits_and_shapes_stay(uneven, monkeypatch):
    world = World(monkeypatch, busy=0.3, uneven=uneven).finished()
    assert ("CUDA graphs" in world.trained_with()) != uneven
    # Rows of different starts had other batches, so all are timed anew.
    assert world.timed.count("as_is") == 1 + uneven


def test_where_steps_differ_a_row_that_is_clearly_slower_is_not_timed_again(monkeypatch):
    world = World(monkeypatch, {"torch.compile": 0.7}, uneven=True).finished()
    assert [len(cell.trials) for cell in world.results.cells if cell.compile] == [1]


def test_rows_with_cuda_graphs_start_together_once_each_has_its_memory_figure(monkeypatch):
    world = World(monkeypatch, busy=0.3).finished()
    world.script._needs = needs = object()
    assert world.script.needs() is needs
    for trial in world.results.cells[0].trials:
        trial.memory = None
    assert world.script.needs() is None


def scatter(world, cell, factors):
    for trial, factor in zip(cell.trials, factors, strict=True):
        trial.seconds, trial.step_ms = trial.seconds * factor, [ms * factor for ms in trial.step_ms]
    world.save()


@pytest.mark.parametrize(("factors", "against_as_is"), [((0.97, 1, 1.03), "faster"), ((0.7, 1, 1.4), "undecided")])
def test_a_scattered_row_gets_no_more_rounds_if_the_fastest_builds_on_it(monkeypatch, factors, against_as_is):
    world = World(monkeypatch, busy=0.3).finished()
    cells, fastest = world.results.cells, _winner(world.results, COMMAND, "runs/train", _changes_in(["precision=bf16"]))
    stage = next(cell for cell in cells if cell.id == fastest.builds_on)
    scatter(world, stage, factors)
    assert (stage.vs_baseline.verdict, next_round(cells, 5)) == (against_as_is, [])
    fastest.builds_on = None
    assert {fastest.id, stage.id} <= {cell.id for cell in next_round(cells, 5)}


def test_a_scattered_row_gets_more_rounds_if_it_may_be_the_answer_in_the_scripts_precision(monkeypatch):
    world = World(monkeypatch, fused_optimizer=True).finished()
    as_is, own = world.results.cells[0], _winner(world.results, COMMAND, "runs/train", _changes_in([]))
    assert own.id in {cell.builds_on for cell in world.results.cells if cell.lowers_precision}
    scatter(world, own, (0.9, 1, 1.1))
    assert next_round(world.results.cells, 5) == [as_is, own]


def test_a_resumed_search_times_only_the_rows_that_it_lacks(monkeypatch):
    whole, world = World(monkeypatch).finished(), World(monkeypatch)
    monkeypatch.setattr(World, "out_of_time", property(lambda self: len(self.timed) == 3))
    world.search.go()
    assert world.results.cells[0].search_is_due
    monkeypatch.setattr(World, "out_of_time", False)
    assert world.finished().timed == whole.timed
