"""A finding names the user's line, whatever their folders are called."""

import logging
import traceback
from pathlib import Path

import lightning
import pytest
import torch

import attnbench
from attnbench.loop.compile_log import CompileLog
from attnbench.source_lines import calling_line

TORCH, OURS = Path(torch.__file__).parent, Path(attnbench.__file__).parent
USERS = [
    f"{TORCH}titan/model.py",
    f"{OURS}/scripts/model.py",
    "/projects/lightning/model.py",
    "/projects/attention/intercept/model.py",
    "/projects/<new>/model.py",
    "/projects/my_dynamo/model.py",
]
PLUMBING = [
    TORCH / "nn/functional.py",
    lightning.__file__,
    logging.__file__,
    OURS / "attention/intercept/router.py",
    OURS / "attention/backend.py",
    OURS / "processes/worker.py",
    OURS / "workloads/hf/interface.py",
    "<string>",
]


def logged(channel, text):
    log = CompileLog()
    log.emit(logging.makeLogRecord({"name": f"torch._dynamo.__{channel}", "msg": text}))
    return log.summary()


@pytest.mark.parametrize("file", USERS)
def test_the_users_line_is_found_below_the_plumbing(file):
    frames = [("/projects/train.py", 1), (file, 7), *((str(each), 3) for each in PLUMBING)]
    assert calling_line(traceback.StackSummary.from_list([(*frame, "f", "") for frame in frames])) == "model.py:7"

    lines = "".join(f'  File "{name}", line {number}, in f\n' for name, number in frames)
    text = f"Graph break in user code at {PLUMBING[0]}:3\nGraph Break Reason: why\nUser code traceback:\n{lines}"
    assert [event.where for event in logged("graph_breaks", text).breaks] == ["model.py:7"]


@pytest.mark.parametrize(("file", "where"), [(USERS[-1], "model.py:7"), ("_dynamo/output_graph.py", "train.py:1")])
def test_a_failed_guard_names_the_users_line_and_never_dynamos(file, where):
    text = f"Recompiling function f in /projects/train.py:1\n    - 0/0: n == 1  # if n:  # {file}:7 in f"
    assert [event.where for event in logged("recompiles", text).failed_guards] == [where]


def test_a_stack_of_plumbing_alone_gives_its_last_line():
    assert calling_line(traceback.StackSummary.from_list([(str(PLUMBING[0]), 3, "f", "")])) == "functional.py:3"
