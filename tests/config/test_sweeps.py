"""From a config and its overrides to cells, groups and baselines."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench.config.overrides import SHIPPED
from attnbench.errors import InputError
from attnbench.report.labels import setting
from tests.helpers import cells_of

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)

VALUES = {
    "attention": ["sdpa", "naive", "flex", "xformers"],
    "compile.mode": ["eager", "inductor", "aot_eager"],
    "data.seq_len": [64, 128, 4096],
    "data.batch_size": [1, 2, 8],
    "train.checkpointing": [False, True],
    "precision": ["32-true", "bf16-mixed"],
}
sweeps = st.fixed_dictionaries(
    {}, optional={key: st.lists(st.sampled_from(v), min_size=1, max_size=2, unique=True) for key, v in VALUES.items()}
)
SWEEP = {"model": "gpt2", "sweep": {"attention": ["sdpa", "naive"], "compile": ["eager", "inductor"]}}


def values(cells, *keys):
    return [tuple(setting(cell.config, key) for key in keys) for cell in cells]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("path", sorted(SHIPPED.rglob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_config_loads_by_name_and_holds_its_baselines(path, device):
    cells = cells_of(str(path.relative_to(SHIPPED).with_suffix("")), device=device)
    assert len(cells) > 1
    assert {cell.baseline for cell in cells} <= {cell.id for cell in cells}


@quick
@given(sweeps)
def test_a_sweep_is_its_grid_with_a_baseline_in_each_group(sweep):
    cells = cells_of({"model": "gpt2", "sweep": sweep})
    assert len(set(values(cells, *sweep))) == len({cell.id for cell in cells}) == math.prod(map(len, sweep.values()))
    by_id = {cell.id: cell for cell in cells}
    for cell in cells:
        baseline = by_id[cell.baseline]
        assert baseline.group == cell.group
        for key, swept in sweep.items():
            expected = swept[0] if key in ("attention", "compile.mode") else setting(cell.config, key)
            assert setting(baseline.config, key) == expected
    functions = math.prod(len(sweep.get(key, [1])) for key in ("data.seq_len", "precision"))
    assert len({cell.group for cell in cells}) == functions


@quick
@given(sweeps, sweeps)
def test_overrides_give_the_cells_of_the_merged_file(written, typed):
    arguments = [f"{key}={','.join(map(str, swept))}" for key, swept in typed.items()]
    overridden = cells_of({"model": "gpt2", "sweep": written}, *arguments)
    assert {cell.id for cell in overridden} == {c.id for c in cells_of({"model": "gpt2", "sweep": written | typed})}


def test_a_bracketed_list_is_one_value():
    (cell,) = cells_of({"model": "video"}, "model.kernel_size=[3,5,7]")
    assert cell.config.model.kernel_size == (3, 5, 7)
    assert len(cells_of({"model": "video"}, "model.kernel_size=[3,5,7],full")) == 2


def test_all_is_every_backend():
    assert {"sdpa", "flex", "natten", "fla"} <= {c.config.attention for c in cells_of(SWEEP, "attention=all")}


def test_add_and_skip():
    rules = {"add": [{"attention": "flex", "model.window": 8}], "skip": [{"attention": "naive", "compile": "inductor"}]}
    assert values(cells_of(SWEEP | {"sweep": SWEEP["sweep"] | rules}), "attention", "compile.mode", "model.window") == [
        ("sdpa", "eager", None),
        ("sdpa", "inductor", None),
        ("naive", "eager", None),
        ("flex", "eager", 8),
        ("flex", "inductor", 8),
    ]


def test_an_eager_cell_is_not_repeated_for_each_compile_option():
    cells = cells_of(SWEEP, "attention=sdpa", "compile.fullgraph=true,false")
    assert values(cells, "compile.mode", "compile.fullgraph") == [
        ("eager", False),
        ("inductor", True),
        ("inductor", False),
    ]


def test_extends_overrides_key_by_key_and_keeps_each_files_paths(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/text.txt").write_text("words")
    (tmp_path / "base/base.yaml").write_text("extends: gpt2\ndata: {path: text.txt}\nattention: naive")
    (tmp_path / "own.yaml").write_text("extends: base/base.yaml\ndata: {batch_size: 3}")
    cells = cells_of(tmp_path / "own.yaml", device="cuda")
    assert values(cells, "attention", "compile.mode") == [("naive", "eager"), ("naive", "inductor")]
    assert set(values(cells, "data.path", "data.batch_size")) == {(str(tmp_path / "base/text.txt"), 3)}


def test_on_cpu_applies_only_there_and_loses_to_the_command_line():
    assert set(values(cells_of("gpt2", device="cuda"), "model.preset")) == {("small",)}
    assert set(values(cells_of("gpt2", "data.seq_len=99"), "model.preset", "data.seq_len")) == {("tiny", 99)}


def test_tokens_per_batch_sets_the_rows_of_each_length():
    cells = cells_of({"model": "gpt2"}, "data.tokens_per_batch=8k", "data.seq_len=256,4k")
    assert values(cells, "data.batch_size", "data.seq_len") == [(32, 256), (2, 4096)]


def test_padded_and_packed_share_a_group_and_fixed_does_not():
    fixed, padded, packed = cells_of({"model": "gpt2"}, "data.batching=fixed,padded,packed")
    assert fixed.group != padded.group == packed.group


def test_an_id_depends_on_the_settings_and_not_on_their_spelling():
    (cell,) = cells_of({"model": "gpt2"})
    spelt_out = {
        "model": {"name": "gpt2", "preset": "small", "layers": 12},
        "data": {"seq_len": 1024},
        "compile": "off",
    }
    assert cells_of(spelt_out)[0].id == cell.id != cells_of({"model": "gpt2"}, "model.layers=11")[0].id


def test_skip_takes_lists_other_spellings_and_cells_that_would_be_invalid():
    sweep = {"model.heads": [7, 12], "data.seq_len": [512, 1024, "2k"], "attention": ["sdpa", "flash_attn"]}
    skip = [{"model.heads": 7}, {"data.seq_len": ["1k", 2048], "attention": "flash-attn", "compile": "off"}]
    assert values(cells_of({"model": "gpt2", "sweep": sweep | {"skip": skip}}), "data.seq_len", "attention") == [
        (512, "sdpa"),
        (512, "flash_attn"),
        (1024, "sdpa"),
        (2048, "sdpa"),
    ]


def test_tile_shapes_are_given_to_the_backends_that_take_them():
    rules = [{"attention": "flex", "options.kv_tile": shape} for shape in ([4, 4, 8], [2, 8, 8])]
    cells = cells_of({"model": "video", "sweep": {"attention": ["sdpa"], "add": rules}})
    assert [(cell.config.attention, cell.config.options) for cell in cells] == [
        ("sdpa", {}),
        ("flex", {"kv_tile": [4, 4, 8]}),
        ("flex", {"kv_tile": [2, 8, 8]}),
    ]
    assert len({(cell.group, cell.baseline) for cell in cells}) == 1


PARTS = {
    "data": {"seq_len": 64},
    "train": {"clip": 2},  # nothing to the operator
    "parts": {
        "alone": {"op": {"heads": 2}, "sweep": {"attention": ["naive", "sdpa"]}},
        "whole": {"model": "gpt2", "data": {"seq_len": 32}, "on_cpu": {"model": {"preset": "tiny"}}},
    },
}


def test_parts_have_their_own_keys_on_top_of_the_shared_ones():
    cells = cells_of(PARTS, "data.batch_size=3")
    assert [cell.part for cell in cells] == ["alone", "alone", "whole"]
    assert values(cells, "data.seq_len", "data.batch_size", "model.preset") == [(64, 3, None)] * 2 + [(32, 3, "tiny")]
    assert [cell.baseline for cell in cells] == [cells[0].id, cells[0].id, cells[2].id]
    assert cells_of(PARTS, "part=whole,alone") == cells_of(PARTS)
    assert values(cells_of(PARTS, "part=whole", "model.layers=1"), "model.layers") == [(1,)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (PARTS | {"part": "hole"}, 'Did you mean "whole"'),
        (PARTS | {"part": "alone"}, "train.clip would have no effect"),
        ({"model": "gpt2", "part": "a"}, "has no `parts`"),
        ({"model": "gpt2", "parts": {}}, "1 to 16 names"),
        ({"model": "gpt2", "parts": ["a"]}, "expected keys and values"),
        ({"model": "gpt2", "parts": {"a": {"parts": {}}}}, "top of the file"),
        ({"model": "gpt2", "parts": {"a": {"part": "a"}, "b": {}}}, "top of the file"),
        ({"model": "gpt2", "parts": {"a": {}, "b": {"measure.trials": 1}}}, "holds for the whole run"),
        ({"extends": "cases/nested", "parts": {"a": {}}}, "has parts already"),
        ({"op": {"q_len": 1}, "data": {"batching": "packed"}}, "`padded` for padded keys"),
        ({"op": {"q_len": 1, "causal": True}, "data": {"batching": "padded"}}, "no causal or window"),
        ({"op": {"q_len": 1}, "data": {"batching": "padded", "lengths": [0, 5]}}, "at least one key"),
    ],
)
def test_bad_parts_and_padded_keys(config, message):
    with pytest.raises(InputError, match=message):
        cells_of(config)


def test_dropping_the_added_cells_drops_a_baseline_among_them():
    cells = cells_of("video", "sweep.add=[]", device="cuda")
    baselines = {cell.baseline for cell in cells}
    assert [(c.config.attention, c.config.model.kernel_size) for c in cells if c.id in baselines] == [
        ("sdpa", (7, 7, 11))
    ]


def test_an_error_at_cpu_size_says_that_the_config_was_scaled_down():
    with pytest.raises(InputError, match=r"exceeds the 4 tokens .*`on_cpu`"):
        cells_of("video", "model.kernel_size=[7,7,11]")


def test_a_backends_options_are_swept_within_one_group():
    cells = cells_of({"model": "gpt2", "attention": "flex"}, "options.BLOCK_M=null,64,128", device="cuda")
    assert [cell.config.options for cell in cells] == [{}, {"BLOCK_M": 64}, {"BLOCK_M": 128}]
    assert {(cell.group, cell.baseline) for cell in cells} == {(cells[0].group, cells[0].id)}
    assert cells[0].id == cells_of({"model": "gpt2", "attention": "flex"}, device="cuda")[0].id


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "attention=flash_attn options.determinstic=true",
            "flash_attn has no option determinstic. It has: deterministic",
        ),
        ("attention=sdpa,flash_attn options.deterministic=true", "sdpa has no option deterministic.*sweep.add"),
        ("attention=flex options.BLOCK_M=true", "takes a whole number, not True"),
        ("attention=flex options.kv_tile=[4,4,8]", "options.kv_tile: it needs a neighborhood"),
        ("attention=flex model=video options.kv_tile=[4,4]", "one number for each of 3 axes"),
        ("attention=flex model=video tiles.kv=[4,4,8]", 'unknown key "tiles"'),
    ],
)
def test_an_option_that_cannot_take_effect_is_an_error(overrides, message):
    with pytest.raises(InputError, match=message):
        cells_of({"model": "gpt2"}, *overrides.split(), device="cuda")
