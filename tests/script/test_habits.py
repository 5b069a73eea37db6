"""What is read off a script's model, how its sizes are marked, and the line that compiles it by hand."""

import pytest
import torch
from torch import nn

from attnbench.changes.changing_sizes import SizeWatch, marked
from attnbench.changes.compile import CompileChange
from attnbench.changes.model import ScriptModel
from attnbench.config.schema import CellConfig
from attnbench.loop.compile import compile_arguments
from attnbench.results.record import InputSize
from attnbench.script import habits


@pytest.mark.parametrize(
    ("settings", "is_pointwise"),
    [({}, True), ({"kernel_size": 3}, False), ({"stride": 2}, False), ({"groups": 8}, False), ({"out": 1}, False)],
)
def test_convolutions_count_as_pointwise_if_a_matmul_could_do_a_good_part_of_the_model(
    settings, is_pointwise, monkeypatch
):
    monkeypatch.setattr(habits, "MODEL", found := ScriptModel())
    settings = {"out": 8, "kernel_size": 1} | settings
    model = nn.Sequential(nn.Linear(16, 16), nn.Conv1d(8, settings.pop("out"), **settings))
    with found.finding():
        model(torch.ones(2, 8, 16))
    assert habits.habits_of([], "eager", torch.device("cpu")).has_pointwise_convolutions == is_pointwise


def test_a_changing_size_is_found_once_and_not_in_a_call_with_other_arguments():
    watch = SizeWatch()

    def call(root, length, **others):
        return watch.add(root, ((), {"labels": torch.ones(4), "ids": torch.ones(4, length)} | others))

    found = [call(0, 8), call(1, 5), call(0, 7, memory=torch.ones(3)), call(0, 7), call(0, 6), call(1, 5)]
    assert found == [set(), set(), set(), {(0, 1, 1)}, set(), set()]


def test_a_marked_size_is_dynamic_in_that_call_alone_and_the_scripts_own_marks_stay():
    plain, own, symbolic = torch.ones(4, 8), torch.ones(5, 9), []
    torch._dynamo.maybe_mark_dynamic(own, 0)

    def backend(graph, inputs):
        symbolic.append(sum(isinstance(x, torch.SymInt) for x in inputs))
        return graph.forward

    with marked([InputSize(0, 0, 1), InputSize(0, 1, 1)], [plain, own]):
        torch.compile(lambda x, y: x.sum() + y.sum(), backend=backend)(plain, own)
    torch.compile(lambda x, y: x.sum() - y.sum(), backend=backend)(plain, own)
    assert (symbolic, vars(plain)) == ([3, 1], {})


@pytest.mark.usefixtures("no_model_is_left")
@pytest.mark.parametrize("mode", ["inductor", "reduce-overhead", "max-autotune"])
def test_the_line_by_hand_compiles_with_the_rows_options(mode):
    compile = {"mode": mode, "options": {"conv_1x1_as_mm": True}}
    config = CellConfig.model_validate({"script": {"command": ["script"], "directory": "."}, "compile": compile})

    class Model:
        def compile(self, **arguments):
            torch.compile(lambda: None, **arguments)  # it refuses a mode beside options
            return arguments

    script = habits.habits_of([], "eager", torch.device("cpu"))
    by_hand = eval(CompileChange(config).by_hand(script), {"model": Model(), "torch": torch})
    assert by_hand == {"options": compile_arguments(config.compile)["options"]}
