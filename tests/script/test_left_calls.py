"""An evaluation's call that the backend refuses keeps the script's own attention, and ends nothing."""

import re
import subprocess
import sys

import pytest

from tests.script.helpers import BACKENDS, EXEC, SCRIPTS, lines_of, losses, rank

pytestmark = pytest.mark.slow

SCRIPT = [sys.executable, str(SCRIPTS / "evaluates.py")]
NOTE = "A call that is not trained keeps the script's own attention, since needs_16_bits cannot run it: "


def under_exec(changes, flags):
    command = [*EXEC, "needs_16_bits", *changes, "--plugin", BACKENDS, "--", *SCRIPT, "--steps=12", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        (["precision=bf16"], ["--written_out", "--with_gradients"]),
        ([], ["--autocast", "--compile", "--mask"]),
        ([], ["--autocast", "--with_gradients"]),
        pytest.param(["precision=bf16"], ["--copy", "--with_gradients"], marks=pytest.mark.extended),
        pytest.param([], ["--autocast", "--written_out", "--with_gradients"], marks=pytest.mark.extended),
        pytest.param(["precision=bf16"], ["--saliency", "--with_gradients"], marks=pytest.mark.extended),
        pytest.param([], ["--autocast", "--compile"], marks=pytest.mark.extended),
        pytest.param([], ["--autocast", "--mask"], marks=pytest.mark.extended),
        pytest.param(["precision=bf16", "compile=aot_eager"], ["--written_out"], marks=pytest.mark.extended),
        pytest.param(["precision=bf16"], ["--written_out", "--compile"], marks=pytest.mark.extended),
        pytest.param([], ["--autocast", "--teacher", "--with_gradients"], marks=pytest.mark.extended),
        pytest.param([], ["--autocast", "--last_query"], marks=pytest.mark.extended),
    ],
)
def test_exec_evaluates_in_fp32_as_the_script_does_and_says_so_once(changes, flags):
    done = under_exec(changes, flags)
    assert (done.returncode, done.stderr.count(NOTE)) == (0, 1), done.stderr
    ours, plain = losses(map(str.split, done.stdout.splitlines())), losses(lines_of(*SCRIPT, "--steps=12", *flags))
    assert (len(ours), ours) == (3, pytest.approx(plain, rel=1e-5))


@pytest.mark.parametrize("flags", [[], ["--reentrant"], pytest.param(["--compile"], marks=pytest.mark.extended)])
def test_a_trained_call_that_is_refused_still_stops_the_script(flags):
    done = under_exec([], ["--autocast", "--fp32_later", *flags])
    assert (done.returncode, NOTE in done.stderr, done.stdout.count("loss")) == (1, True, 2)
    assert "needs_16_bits cannot run this: it needs 16 bits" in done.stderr


def test_a_refused_first_call_stops_the_script_before_its_update_with_one_message():
    done = under_exec([], [])
    assert (done.returncode, done.stdout, done.stderr.count("attnbench exec:")) == (1, "", 1), done.stderr
    assert re.search(r"at \S*evaluates.py:\d+, needs_16_bits cannot run this: it needs 16 bits", done.stderr)


def test_the_first_pass_of_reentrant_checkpointing_keeps_the_backend_after_an_evaluation():
    done = under_exec([], ["--autocast", "--compile", "--reentrant"])
    graphs = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("graph")]
    assert graphs[-9:] == ["backend", "backend", "own", *["backend"] * 6], done.stderr


def test_a_pass_in_eval_mode_that_is_trained_gets_the_changes_as_the_other_does():
    done = under_exec(["precision=bf16"], ["--twice", "--steps=4"])  # its one evaluation comes before the changes
    assert (done.returncode, NOTE in done.stderr) == (0, False), done.stderr


def test_a_row_in_bf16_is_ranked_although_the_script_evaluates_in_fp32():
    rows = ["attention=needs_16_bits", "precision=bf16", f"plugins=[{BACKENDS}]"]
    row = rank([*SCRIPT, "--written_out"], *rows).cells[-1]
    assert (row.status, row.reason) == ("ok", None)
    assert f"{NOTE}it needs 16 bits." in row.notes


@pytest.mark.parametrize(("flag", "status"), [("--with_gradients", "ok"), ("--fp32_later", "unsupported")])
def test_a_refused_call_with_gradients_costs_a_backend_its_row_only_if_it_is_trained(flag, status):
    row = rank([*SCRIPT, "--autocast", flag], "attention=needs_16_bits", f"plugins=[{BACKENDS}]").cells[-1]
    assert row.status == status, row.reason
    assert "it needs 16 bits" in (row.reason or " ".join(row.notes))
