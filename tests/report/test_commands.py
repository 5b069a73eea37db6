import shlex

import pytest

from attnbench.report.advice import next_steps
from attnbench.results.ranking import standings
from attnbench.results.record import Invocation
from tests.helpers import cells_of
from tests.results.made_up import add_trial, planned


@pytest.mark.parametrize(
    "command",
    [
        "gpt2",
        "video",
        "video compile=inductor",
        "t5 data.seq_len=256,512 measure.trials=3",
        "performer",
        "packing",
        "llama model.args.num_hidden_layers=1,2",
        "quickstart 'compile=eager,{mode: inductor, fullgraph: true}' data.tokens_per_batch=8k data.seq_len=1k,2k",
        "quickstart model.preset=small,medium env.CHOICE=1,2 model.window=null,64",
        "gpt2 'compile={mode: inductor, fullgraph: true}' attention=sdpa,flex",
        "cases/nested part=training",
        "cases/neighborhood part=model",
        "cases/performer part=lengths",
        "cases/xformers part=gpt2",
    ],
)
@pytest.mark.slow
def test_the_fit_command_names_exactly_the_winner(command):
    config, *overrides = shlex.split(command)
    results = planned(config, *overrides)
    results.invocation = Invocation(config=config, overrides=overrides)
    for winner in results.cells:
        for cell in results.cells:
            cell.trials = []
            add_trial(cell, 1000 if cell is winner else 1)
        assert standings(results.cells, 1)[winner.group].best is winner
        arguments = shlex.split(next_steps(results)[winner.group][0][1])[2:]
        assert [cell.id for cell in cells_of(*arguments, device="cuda")] == [winner.id], arguments
        assert not {"compile=inductor", "compile.mode=inductor"} <= set(arguments)


def test_the_fit_command_keeps_a_null_that_undoes_the_files_value(tmp_path):
    (config := tmp_path / "lengths.yaml").write_text(
        "model: gpt2\n"
        "data: {batching: padded, lengths: {distribution: lognormal, median: 300}}\n"
        "sweep: {data.lengths: [{median: 100}, {distribution: uniform, median: null}]}\n"
    )
    test_the_fit_command_names_exactly_the_winner(str(config))
