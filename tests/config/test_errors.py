"""A bad config names its line, its key and the way out."""

import time

import pytest

from attnbench.config.experiment import Experiment
from attnbench.errors import InputError

BAD = [
    ("attention: flashattn", r'line 2: attention: unknown backend "flashattn". Did you mean "flash_attn"\?'),
    ("sweep:\n  attention:\n    - sdpa\n    - flexx", r'line 5: attention: unknown backend "flexx"'),
    ("atention: sdpa", r'line 2: unknown key "atention". Did you mean "attention"\?'),
    ("data:\n  batch_size: 2\n  seqlen: 8", r'line 4: unknown key "data.seqlen". Did you mean "seq_len"\?'),
    ("batch_size: 2", r'line 2: unknown key "batch_size". Did you mean "data.batch_size"\?'),
    ("attention: sdpa\nattention: flex", r'line 3: "attention" is set twice, first at bad.yaml, line 2'),
    ("data: {seq_len: 8}\ndata.seq_len: 9", r'line 3: "data.seq_len" is set twice'),
    ("data:\n  batch_size: 0", r"line 3: data.batch_size: should be greater than or equal to 1"),
    ("data: {batch_size: true}", "line 2: data.batch_size: expected a number"),
    ("data:\n  seq_len: 1,024", "line 3: data.seq_len: write 1,024 without a thousands separator"),
    ("sweep:\n  data.seq_len: [1,024]", "line 3: .* thousands separator"),
    ("data: {seq_len: [512, 1024]}", "line 2: data.seq_len: .* list them under `sweep`"),
    ("data: {name: text, path: nowhere.txt}", "line 2: data.path: .*nowhere.txt does not exist"),
    ("data: {lengths: [5]}", "line 2: data.lengths would have no effect: it needs `data.batching"),
    ("data: {batching: packed, seq_len: 4, lengths: [5]}", "line 2: data.lengths: the longest document"),
    ("compile: {fullgraph: true}", "line 2: compile.fullgraph would have no effect: no cell is compiled"),
    ("compile: inducter", r'line 2: compile.mode: unknown value "inducter". Did you mean "inductor"\?'),
    ("precision: fp8", 'line 2: precision: unknown value "fp8"'),
    ("train: {lr: .nan}", "line 2: train.lr"),
    ("model.heads: 7", "line 2: model.heads: width 768 cannot be split into 7 heads"),
    ("model.preset: smal", r'line 2: model.preset: unknown preset "smal". Did you mean "small"\?'),
    ("memory_limit: 24", "line 2: memory_limit: 24 is less than 1 MiB; give a unit"),
    ("plugins: [gone.py]", "line 2: plugins: .*gone.py does not exist"),
    ("sweep: {attention: []}", "line 2: sweep.attention: needs at least one value"),
    ("sweep: {attention: [sdpa, sdpa]}", "line 2: sweep.attention: 'sdpa' is listed twice"),
    ("sweep: {measure.trials: [1, 3]}", "line 2: measure.trials holds for the whole run"),
    ("sweep:\n  attention: [sdpa, naive]\n  skip: {attention: flex}", "line 4: sweep.skip: no cell has"),
    ("baseline: {attention: flex}", "line 2: baseline: no cell has attention: flex"),
    ("extends: bad.yaml", "line 2: extends: more than 8 files deep, or in a circle"),
    ("data:\n\tseq_len: 8", "line 3: not valid YAML: .*indent with spaces"),
    ("data:\n  name:\xa0text\n  seq_len: 8", "line 4: not valid YAML: .*no-break space"),
    ("```", "line 2: not valid YAML: .*Markdown fence"),
    ("data: !!python/object/apply:os.getcwd []", "line 2: YAML tags"),
    ("---\nmodel: t5", "line 3: a config is one YAML document"),
]


def read(tmp_path, text, *overrides):
    (tmp_path / "bad.yaml").write_text(text)
    return Experiment(tmp_path / "bad.yaml", overrides)


@pytest.mark.parametrize(("text", "message"), BAD)
def test_a_bad_line(text, message, tmp_path):
    with pytest.raises(InputError, match=f"^bad.yaml, {message}"):
        read(tmp_path, f"model: gpt2\n{text}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "start with `model: gpt2`"),
        ("attention: sdpa", "model: missing; start with"),
        ("model: gtp2", r'line 1: model.name: unknown model "gtp2". Did you mean "gpt2"\?'),
        ("model: video\nsweep:\n  model.kernel_size: [3, 3, 5]", "line 3: .* a list of lists"),
        ("model: {name: video, kernel_size: [9, 7, 7]}", "model.kernel_size: kernel 9 × dilation 1 exceeds the 8"),
    ],
)
def test_a_bad_model(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["attention"], 'argument "attention": expected key=value'),
        (["data.seq_len=long"], 'argument "data.seq_len=long": data.seq_len: should be a valid integer'),
        (["attention=sdpa", "attention=flex"], "For several, write attention=a,b"),
    ],
)
def test_a_bad_argument(overrides, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "model: gpt2", *overrides)


def test_an_unknown_config_name_gets_a_suggestion():
    with pytest.raises(InputError, match='Did you mean "quickstart"'):
        Experiment("quikstart")


_LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
_MANY = str(list(range(1, 101)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (_LAUGHS, "more than 20,000 values"),
        ("env: " + "[" * 5000 + "]" * 5000, "nested deeper than 16|maximum nesting depth"),
        ("env: " + "[" * 20 + "]" * 20, "nested deeper than 16"),
        ("\n".join(f"k{n}: 1" for n in range(7000)), "more than 300 keys"),
        (f"sweep: {{skip: {{data.seq_len: {_MANY}, data.batch_size: {_MANY}, train.seed: {_MANY}}}}}", "no cell has"),
        ("#" * 10**6, "larger than 64 KiB"),
        (f"sweep: {{data.seq_len: {_MANY}, data.batch_size: {_MANY}, train.seed: {_MANY}}}", "1,000,000 cells"),
    ],
    ids=["aliases", "deep nesting", "nesting", "keys", "skip", "size", "cells"],
)
def test_limits_refuse_at_once(text, message, tmp_path):
    start = time.process_time()
    with pytest.raises(InputError, match=message):
        read(tmp_path, f"model: gpt2\n{text}")
    assert time.process_time() - start < 1
