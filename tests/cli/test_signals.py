"""Interrupts, and closing the terminal of a running `fit`."""

import os
import select
import signal
import subprocess
import sys
import time

import pytest

from attnbench.config.schema import CellConfig
from attnbench.fit import checkpoint
from attnbench.interrupts import interrupts_deferred, terminating_as_interrupt
from attnbench.report.terminal import Output, say
from attnbench.results.store import load
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

ENDLESS = ["train.steps=1000000", "train.checkpoint_every=1000000", "train.validate_every=5"]


def test_closing_the_terminal_writes_a_checkpoint(tmp_path):
    window, terminal = os.openpty()

    def as_in_a_shell():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.login_tty(terminal)

    fit = ["fit", "quickstart", "attention=sdpa", "device=cpu", "data.seq_len=32", *ENDLESS, "--out", tmp_path]
    process = subprocess.Popen([sys.executable, "-m", "attnbench", *fit], cwd=ROOT, preexec_fn=as_in_a_shell)
    os.close(terminal)
    try:
        deadline = time.monotonic() + 240
        while not ((tmp_path / "results.json").exists() and load(tmp_path).cells[0].fit):
            assert process.poll() is None
            assert time.monotonic() < deadline
            if select.select([window], [], [], 0.2)[0]:
                os.read(window, 2**16)
        assert not (tmp_path / "training/checkpoint.pt").exists()
        os.close(window)
        assert process.wait(60) == 130
    finally:
        process.kill()
    assert checkpoint.load(tmp_path / "training/checkpoint.pt")["step"] == load(tmp_path).cells[0].fit.steps > 0


def test_output_to_a_closed_terminal_is_dropped_before_the_hangup_arrives():
    window, terminal = os.openpty()
    with os.fdopen(terminal, "w") as file:
        console = Output(file=file)
        os.close(window)
        say(console, "step 5")
        assert console.quiet


def test_an_interrupt_inside_a_serializer_stays_an_interrupt(monkeypatch):
    config = CellConfig.model_validate({"script": {"command": ["script"], "directory": "."}})
    monkeypatch.setattr("attnbench.config.schema.keys_given", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt), terminating_as_interrupt():
        config.model_dump(mode="json")


def test_a_deferred_interrupt_comes_after_the_block():
    done = []

    @interrupts_deferred()
    def interrupted_midway():
        signal.raise_signal(signal.SIGTERM)
        done.append(True)

    with pytest.raises(KeyboardInterrupt), terminating_as_interrupt():
        interrupted_midway()
    assert done


def interrupts_from_two_hangups(inherited):
    before, count = signal.signal(signal.SIGHUP, inherited), 0
    try:
        with terminating_as_interrupt():
            for _ in range(2):
                try:
                    signal.raise_signal(signal.SIGHUP)
                except KeyboardInterrupt:
                    count += 1
        assert signal.getsignal(signal.SIGHUP) is inherited
    finally:
        signal.signal(signal.SIGHUP, before)
    return count


def test_only_the_first_hangup_interrupts_and_a_log_file_is_kept(capfd):
    assert interrupts_from_two_hangups(lambda *_: None) == 1
    os.write(2, b"still logged")
    assert capfd.readouterr().err == "still logged"


def test_nohup_is_respected():
    assert interrupts_from_two_hangups(signal.SIG_IGN) == 0
