"""`attnbench exec`."""

import signal
import subprocess
import sys

import pytest

from attnbench.cli.execute import _winner
from attnbench.errors import InputError
from attnbench.results import store
from tests.results.made_up import timed
from tests.script.helpers import BACKENDS, EXEC, PLAIN


def ran(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [["--dropout=0.2", "--checkpoint"], ["--compile"]],
    ids=["eager", "compiled"],
)
def test_the_losses_and_the_random_state_are_those_of_the_script_edited_by_hand(flags):
    script = [*PLAIN, "--steps=4", "--status=7", *flags]
    ours, by_hand = ran(*EXEC, "sdpa_math", "--", *script), ran(*script, "--by_hand")
    assert (ours.returncode, ours.stdout.count("loss")) == (7, 4), ours.stderr
    assert ours.stdout == by_hand.stdout
    assert "attnbench" not in ours.stderr


@pytest.mark.slow
def test_a_key_of_a_mix_that_no_call_has_is_named():
    done = ran(*EXEC, "{default: sdpa, window: naive, causal: sdpa_math}", "--", *PLAIN, "--steps=2")
    assert (done.returncode, done.stderr.count("no call goes to")) == (0, 1)
    assert "no call goes to `window`" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "flags", "message"),
    [
        ("wrong_gradient", ["--compile"], "wrong_gradient is wrong: the gradient of k"),
        ("takes_no_mask", ["--dropout=0.1"], "takes_no_mask cannot run this: it does not do dropout"),
        pytest.param(
            "takes_no_mask",
            ["--dropout=0.1", "--compile"],
            "takes_no_mask cannot run this: it does not do dropout",
            marks=pytest.mark.extended,
        ),
    ],
)
def test_a_call_that_the_backend_cannot_do_stops_it_before_any_step(backend, flags, message):
    stopped = ran(*EXEC, backend, "--plugin", BACKENDS, "--", *PLAIN, "--steps=4", *flags)
    assert stopped.returncode == 1
    assert "attnbench exec: at plain.py:" in stopped.stderr
    assert message in stopped.stderr
    assert "loss" not in stopped.stdout


def test_input_words_and_signals_are_the_scripts_own():
    code = "import os, sys; print(input(), sys.argv[1:], flush=True); os.kill(os.getpid(), 15)"
    echoed = ran(*EXEC, "naive", "--", sys.executable, "-c", code, "$HOME; *", "--", "--help", input="typed")
    assert (echoed.stdout, echoed.returncode) == ("typed ['$HOME; *', '--', '--help']\n", -signal.SIGTERM)


@pytest.mark.slow
def test_as_is_trains_without_the_plugins_that_are_named():
    done = ran(*EXEC, "as_is", "--plugin", BACKENDS, "--", *PLAIN, "--steps=1")
    assert done.returncode == 0, done.stderr
    assert "no plugin is loaded" in done.stderr


def test_a_built_in_winner_needs_none_of_the_runs_plugins(tmp_path):
    command = [sys.executable, "-c", "print('trained')"]
    results = timed({"as_is": 1, "flash_attn_3": 9}, {"script": {"command": command}})
    results.config["plugins"] = [str(tmp_path / "moved.py")]
    store.save(results, tmp_path)
    command[2] = "import os; print('moved.py' in os.environ['ATTNBENCH_ORDERS'])"
    assert ran(*EXEC, str(tmp_path), "--", *command).stdout == "False\n"


def test_a_folder_gives_the_winner_of_the_same_command(tmp_path):
    command = [sys.executable, "train.py", "--ctx={ctx}"]
    winners, sweep = {1024: "naive", 4096: "sdpa_math"}, ("vars.ctx=1k,4k", "attention=naive,sdpa_math")
    results = timed(
        lambda x: 9 if winners[x.vars["ctx"]] == x.attention else 1, {"script": {"command": command}}, *sweep
    )
    store.save(results, tmp_path)
    code = "import json, os; print(json.loads(os.environ['ATTNBENCH_ORDERS'])['config']['attention'])"
    (tmp_path / "train.py").write_text(code)
    assert ran(*EXEC, str(tmp_path), "--", *command[:2], "--ctx=4096").stdout == "sdpa_math\n"
    (later := tmp_path.with_name(f"{tmp_path.name}-2")).mkdir()
    store.save(results, later)
    assert f"{later} is another run" in ran(*EXEC, str(tmp_path), "--", *command[:2], "--ctx=4096").stderr
    with pytest.raises(InputError, match="several rankings"):
        _winner(results, [*command[:2], "--ctx=7"], "runs/train")
