"""A script's command and its keys."""

import sys

import pytest

from attnbench.cli import _split_off_command
from attnbench.config.experiment import Experiment
from attnbench.errors import InputError
from tests.helpers import cells_of

SCRIPT = {"script": {"command": [sys.executable, "train.py", "--ctx={ctx}"]}}


def test_words_and_variables_stay_as_they_were_typed(tmp_path):
    (file := tmp_path / "a.yaml").write_text(
        f"script: {{command: [{sys.executable}, t.py, 3e-4, 07, true, '{{\"a\": 1}}', '{{lr}}', '{{ctx}}']}}\n"
        "vars: {lr: 1.0e-3, ctx: 4k}"
    )
    config = cells_of(file)[0].config
    assert config.script.filled(config.vars)[2:] == ["3e-4", "07", "true", '{"a": 1}', "1.0e-3", "4096"]
    assert config.script.directory == str(tmp_path)


WORDS = ["007", "8.10", "8.1", "true", "null", "1_000", "9" * 40]


def test_arguments_for_vars_and_env_stay_as_they_were_typed():
    for key in ("vars.ctx", "env.V"):
        rows = [cell.config for cell in cells_of(SCRIPT, "attention=as_is", f"{key}={','.join(WORDS)}")]
        assert [row.env.get("V") or row.script.filled(row.vars)[2].removeprefix("--ctx=") for row in rows] == WORDS


@pytest.mark.parametrize("word", WORDS)
@pytest.mark.parametrize(
    "layout",
    [
        "script: {command: COMMAND}\nvars: {x: WORD}\nenv: {V: WORD}",
        "parts: {v1.5: {script.command: COMMAND, on_cpu: {sweep: {vars.x: [WORD], env: {V: [WORD]}}}}}",
    ],
)
def test_a_file_passes_a_word_on_as_it_was_typed(layout, word, tmp_path):
    text = layout.replace("COMMAND", f"[{sys.executable}, t.py, WORD, '{{x}}']").replace("WORD", word)
    (file := tmp_path / "a.yaml").write_text(text)
    config = cells_of(file, "attention=as_is")[0].config
    assert (config.script.filled(config.vars)[2:], config.env) == ([word, word], {"V": word})


def test_a_number_with_a_thousands_separator_is_still_refused():
    with pytest.raises(InputError, match="thousands separator"):
        cells_of({"model": "gpt2"}, "data.seq_len=1,024")


def test_as_is_is_the_baseline_of_each_command_and_gets_no_options():
    cells = cells_of(SCRIPT, "vars.ctx=1k,4k", "attention=flash_attn", "options.deterministic=true")
    baselines = {cell.id: cell.config for cell in cells if cell.id == cell.baseline}
    assert [(x.attention, x.vars, x.options) for x in baselines.values()] == [
        ("as_is", {"ctx": n}, {}) for n in (1024, 4096)
    ]
    assert [cell.config.options for cell in cells if cell.id not in baselines] == [{"deterministic": True}] * 2
    assert not any(cell.by_default for cell in cells)


def test_may_write_changes_no_id():
    assert cells_of(SCRIPT)[0].id == cells_of(SCRIPT, "script.may_write=out,logs")[0].id


@pytest.mark.parametrize(
    ("overrides", "command", "message"),
    [
        (["vars.lr=1,2"], [sys.executable, "t.py"], r"no script's command has \{lr\}"),
        (["devices=2"], [sys.executable, "t.py"], "a script decides this itself"),
        (["precision=fp16"], [sys.executable, "t.py"], "a script can only be given bf16-mixed"),
        (["compile.scope=block"], [sys.executable, "t.py"], "name the mode too"),
        (["compile=off", "compile.scope=block"], [sys.executable, "t.py"], "would have no effect"),
        (["model=gpt2"], [sys.executable, "t.py"], "not both"),
        ([], ["train.py"], "Write: -- python train.py"),
        ([], ["python train.py | tee log"], "no shell"),
        ([], [sys.executable, "-uS", "t.py"], "skips the .pth file"),
    ],
)
def test_bad_input(overrides, command, message):
    with pytest.raises(InputError, match=message):
        Experiment(None, overrides, command)


def test_the_words_after_two_dashes_are_always_a_command():
    assert _split_off_command(["run", "--strict", "--", "gpt2", "a=1"]) == (["run", "--strict"], ["gpt2", "a=1"])
