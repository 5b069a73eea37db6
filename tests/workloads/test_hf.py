"""transformers' models under our backends, against their own eager attention."""

import copy
from contextlib import nullcontext

import pytest
import torch
import transformers

import attnbench
from attnbench.attention.backend import UnavailableError
from attnbench.attention.catalog import BUILT_IN
from attnbench.attention.check.tolerance import epsilon
from attnbench.attention.registry import get_backend
from attnbench.errors import InputError
from attnbench.verify.prepare import prepare_workload
from attnbench.workloads.hf.finding import checkpointing_switch
from attnbench.workloads.set_up import make_workload
from tests.attention.test_swapped_masks import register_both
from tests.helpers import FAULTS, by_backend, cells_of, installed, tiny_run, usual_dtype, workload_of

SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
DECODER = SIZES | {"vocab_size": 99, "num_key_value_heads": 1, "head_dim": 64}
LLAMA4_MLP = {"intermediate_size_mlp": 64}
DEEPSEEK_HEADS = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 128, "v_head_dim": 128}
TYPES = {
    "gpt2": {"n_embd": 128, "n_layer": 2, "n_head": 2, "vocab_size": 99, "scale_attn_by_inverse_layer_idx": True},
    "bert": SIZES | {"vocab_size": 99},
    "vit": SIZES | {"image_size": 32, "patch_size": 4},
    "t5": {"d_model": 32, "d_kv": 64, "d_ff": 48, "num_layers": 2, "num_heads": 2, "vocab_size": 99},
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 9},
    "gemma2": DECODER | {"sliding_window": 9, "attn_logit_softcapping": 1.0},
    "gemma3_text": DECODER | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": DECODER | {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": DECODER | {"attention_chunk_size": 16, "no_rope_layers": [1, 0], "moe_layers": [], **LLAMA4_MLP},
    "deepseek_v3": SIZES | {"vocab_size": 99, "num_key_value_heads": 2, "first_k_dense_replace": 2, **DEEPSEEK_HEADS},
    "modernbert": SIZES | {"vocab_size": 99, "local_attention": 12, "pad_token_id": 0},
}
HEADS = {"bert": "MaskedLM", "modernbert": "MaskedLM", "vit": "ImageClassification", "t5": "Seq2SeqLM"}
SOFTMAX = [name for name in BUILT_IN if get_backend(name).limits.only is None]
LENGTHS = torch.tensor([70, 33, 2])


def tiny(kind, device="cpu", attention="eager", **changes):
    torch.manual_seed(0)
    extra = {"decoder_start_token_id": 0} if kind == "t5" else {"initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(kind, **TYPES.get(kind, DECODER) | extra | changes)
    config.use_cache = False
    head = getattr(transformers, f"AutoModelFor{HEADS.get(kind, 'CausalLM')}")
    return head.from_config(config, attn_implementation=attention).to(device).eval()


def inputs(kind, side, device="cpu"):
    if kind == "vit":
        batch = {"pixel_values": torch.randn(3, 3, 32, 32), "labels": torch.tensor([0, 1, 1])}
        return {name: x.to(device) for name, x in batch.items()}
    ids, real = torch.randint(1, 99, (3, 70)), torch.arange(70) < LENGTHS[:, None]
    real = real.flip(1) if side == "left" else real | (side == "none")
    # Padded positions predict nothing, since a backend that gets lengths leaves them out.
    labels = ids[:, :20].clone() if kind == "t5" else ids.where(real & real.roll(1, 1) & real.roll(-1, 1), -100)
    return {"input_ids": ids.to(device), "attention_mask": real.long().to(device), "labels": labels.to(device)}


def loss_and_gradients(model, batches, half=False):
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=half):
        loss = sum(weight * model(**batch).loss for batch, weight in batches)
    loss.backward()
    return loss.item(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


FEATURES_OF = {
    "gpt2": {"causal"},
    "llama": {"causal", "gqa"},
    "mistral": {"causal", "gqa", "window"},
    "gemma2": {"causal", "gqa", "window", "softcap"},
    "gemma3_text": {"causal", "gqa", "window"},
    "gpt_oss": {"causal", "gqa", "window", "sinks"},
    "llama4_text": {"causal", "gqa", "chunk"},
    "deepseek_v3": {"causal", "unequal heads"},
    "modernbert": {"window"},
}


@pytest.fixture
def unchecked(monkeypatch):
    """These tests compare with transformers itself, so the checks of `use` would only add time."""
    monkeypatch.setattr("attnbench.verify.as_it_trains._check", lambda *_, **__: None)


def refused_unless(name, needed, device):
    """A backend must compute what its limits promise, and refuse the rest."""
    limits = installed(name, device).limits
    supported = needed <= limits.supports[device.type] | (set() if limits.equal_head_dims else {"unequal heads"})
    needs_a_mask = name == "sdpa_flash" and device.type == "cuda" and "padded" in needed and "causal" not in needed
    return nullcontext() if supported and not needs_a_mask else pytest.raises(UnavailableError, match="cannot run this")


def assert_matches_eager(model, backend, batch, reference=None):
    """In fp32 on CPU. In bf16, the bound is three times the error of their eager attention in bf16."""
    half, reference = model.device.type == "cuda", reference or [(batch, 1.0)]
    loss, gradient = loss_and_gradients(model, reference)
    rounded_loss, rounded = loss_and_gradients(model, reference, half)
    attnbench.use(model, backend)
    ours = loss_and_gradients(model, [(batch, 1.0)], half)
    assert abs(ours[0] - loss) <= 3 * abs(rounded_loss - loss) + epsilon(usual_dtype(model.device)) * loss
    assert (ours[1] - gradient).norm() <= 3 * (rounded - gradient).norm() + 1e-5 * gradient.norm()


@pytest.mark.parametrize("backend", SOFTMAX)
@pytest.mark.parametrize(
    ("kind", "side"),
    [(kind, side) for kind in TYPES for side in ("none", "left", "right") if kind != "vit" or side == "none"],
)
def test_loss_and_gradients(kind, side, backend, device, unchecked):
    # Padding on the left is a document of its own. T5 has two sequences, so its masks stay tensors.
    needed = {"none": set(), "left": {"packed"}, "right": {"padded"}}[side]
    if kind == "t5":
        needed = {"bias", "cross", "causal"} | (set() if side == "none" else {"mask"})
    needed |= FEATURES_OF.get(kind, set())
    model, batch = tiny(kind, device), inputs(kind, side, device)
    with refused_unless(backend, needed, device):
        assert_matches_eager(model, backend, batch)


@pytest.mark.parametrize("backend", SOFTMAX)
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gemma3_text", "gpt_oss", "llama4_text", "deepseek_v3"])
def test_packed_documents_equal_running_them_one_by_one(kind, backend, device, unchecked):
    if kind == "llama4_text" and not hasattr(transformers.masking_utils, "remap_positions_for_packed_sequence"):
        pytest.skip("this transformers counts chunks from the start of the row, and a backend follows it")
    rows = [[40, 2, 28], [70]]
    ids = torch.randint(99, (2, 70), device=device)
    positions = torch.tensor([[n for size in row for n in range(size)] for row in rows], device=device)
    packed = {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}
    documents = [part[None] for row, sizes in zip(ids, rows, strict=True) for part in row.split(sizes)]
    singles = [({"input_ids": x, "labels": x}, (x.numel() - 1) / (140 - 4)) for x in documents]
    with refused_unless(backend, FEATURES_OF[kind] | {"packed"}, device):
        assert_matches_eager(tiny(kind, device), backend, packed, singles)


@pytest.mark.parametrize("backend", ["sdpa", "naive", "like_flash"])
@pytest.mark.parametrize("theirs", ["sdpa", "eager"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "bert"])
def test_a_loss_that_reads_padded_positions_stays_or_is_refused(kind, side, theirs, backend, unchecked, monkeypatch):
    register_both(monkeypatch)
    model, batch = tiny(kind, attention=theirs), inputs(kind, side)
    batch["labels"] = batch["input_ids"]
    is_refused = backend == "like_flash" and (kind == "bert" or (side, theirs) != ("left", "sdpa"))
    with pytest.raises(UnavailableError, match="the loss reads padded positions") if is_refused else nullcontext():
        assert_matches_eager(model, backend, batch)


READ_THEIR_MASK = {
    "doge": {"keep_window_size": 99},
    "deepseek_v4": {
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "mlp_layer_types": ["moe", "moe"],
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "q_lora_rank": 16,
        "o_lora_rank": 16,
        "o_groups": 2,
    },
}


@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("kind", READ_THEIR_MASK)
def test_a_model_that_reads_its_mask_gets_the_tensor(kind, side, unchecked):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")
    assert_matches_eager(tiny(kind, **READ_THEIR_MASK[kind]), "naive", inputs(kind, side))


def test_a_mask_with_holes_is_kept_as_a_tensor():
    batch = inputs("bert", "right")
    batch["attention_mask"][0, 5] = 0
    assert_matches_eager(tiny("bert"), "sdpa", batch)
    with pytest.raises(UnavailableError, match="arbitrary masks"):
        assert_matches_eager(tiny("bert"), "nested", batch)


def test_checkpointing_recomputes_with_its_own_batchs_plan():
    model, batches = tiny("llama").train(), [(inputs("llama", side), 0.5) for side in ("left", "right")]
    expected = loss_and_gradients(model, batches)
    model.gradient_checkpointing_enable()
    attnbench.use(model, "naive")
    torch.testing.assert_close(loss_and_gradients(model, batches), expected)


@pytest.mark.skipif(
    not hasattr(transformers.PreTrainedModel, "activation_checkpointing_enable"), reason="it has only the older name"
)
def test_checkpointing_without_the_name_that_transformers_6_drops(monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "_is_overridden", lambda *_: False)
    monkeypatch.delattr(transformers.PreTrainedModel, "gradient_checkpointing_enable")
    model = tiny("llama")
    checkpointing_switch(model)({"use_reentrant": False})
    assert all(layer.gradient_checkpointing for layer in model.model.layers)


def test_generation_a_copy_and_a_second_switch():
    model, batch = tiny("llama"), inputs("llama", "left")
    del batch["labels"]
    options = {"max_new_tokens": 5, "do_sample": False, "use_cache": True}
    expected = model.generate(**batch, **options)
    attnbench.use(model, "sdpa_math")
    attnbench.use(model, "sdpa")
    assert torch.equal(copy.deepcopy(model).generate(**batch, **options), expected)


@pytest.mark.slow
@pytest.mark.extended
def test_a_compiled_script():
    model, batch = tiny("llama"), inputs("llama", "left")
    expected = loss_and_gradients(model, [(batch, 1.0)])
    attnbench.use(model, "sdpa")
    torch.testing.assert_close(loss_and_gradients(torch.compile(model, backend="aot_eager"), [(batch, 1.0)]), expected)


def test_the_sinks_get_their_own_gradient():
    model, batch = tiny("gpt_oss"), [(inputs("gpt_oss", "right"), 1.0)]
    sinks = [layer.self_attn.sinks for layer in model.model.layers]
    loss_and_gradients(model, batch)
    expected = [x.grad for x in sinks]
    attnbench.use(model, "naive")
    loss_and_gradients(model, batch)
    assert all(x.any() for x in expected)
    torch.testing.assert_close([x.grad for x in sinks], expected, rtol=1e-3, atol=0)


def test_use_takes_a_mix():
    model, batch = tiny("gemma3_text"), inputs("gemma3_text", "none")
    assert_matches_eager(model, {"default": "sdpa_flash", "window": "naive"}, batch)
    attnbench.use(model, {"default": "sdpa", "window": "nested"})
    with pytest.raises(UnavailableError, match=r"nested cannot run this: .*windows"):
        model(**batch)


def test_a_model_without_attention_is_an_error():
    with pytest.raises(ValueError, match="holds no transformers model"):
        attnbench.use(torch.nn.Linear(2, 2), "sdpa")


def hf(kind, **changes):
    return {"name": "hf", "id": kind, "args": TYPES[kind] | changes}


@pytest.mark.parametrize(
    ("kind", "batching"),
    [
        ("gpt2", "fixed"),
        pytest.param("bert", "padded", marks=pytest.mark.extended),
        ("bert", "packed"),
        ("vit", "fixed"),
        pytest.param("t5", "padded", marks=pytest.mark.extended),
        ("mistral", "packed"),
        pytest.param("gemma3_text", "packed", marks=pytest.mark.extended),
    ],
)
@pytest.mark.slow
def test_a_cell_compiles_whole_and_passes_the_check(kind, batching, device, tmp_path):
    data = {"batch_size": 3} | ({} if kind == "vit" else {"seq_len": 48, "batching": batching})
    compile = {"mode": "aot_eager", "fullgraph": True}
    workload = workload_of(tmp_path, device, model=hf(kind), data=data, compile=compile)
    prepared = prepare_workload(workload)
    assert (prepared.compile.graph_breaks, prepared.compile.failed_guards) == (0, [])
    assert prepared.check.model > 0, "the model was compared with itself"


def test_flops_count_only_the_pairs_of_each_document(tmp_path):
    data = {"batch_size": 1, "seq_len": 48, "batching": "packed", "lengths": [40, 8]}
    workload = workload_of(tmp_path, model=hf("llama"), data=data)
    weights = sum(m.weight.numel() for m in workload.module.modules() if isinstance(m, torch.nn.Linear))
    pairs = 40 * 41 // 2 + 8 * 9 // 2
    expected = 2 * weights * 48 + 2 * 4 * 128 * pairs
    assert workload.flops(workload.batches(0)[0].lengths) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (hf("llama", num_layers=1), {}, 'model.args.num_layers: .* Did you mean "num_hidden_layers"'),
        (hf("t5"), {"batching": "packed"}, "cannot be told where packed documents start"),
        (hf("bert"), {}, "bert has 512 positions, and a row has 1024"),
        (hf("vit"), {"seq_len": 64}, "data.seq_len: an image model"),
        (hf("llama") | {"task": "masked_lm"}, {}, "model.task: llama has no such head"),
        (hf("llama") | {"lora": {"rank": 4}}, {"seq_len": 8}, "model.lora: .*rank"),
    ],
)
def test_what_cannot_be_used_says_why(model, data, message, tmp_path):
    with pytest.raises(InputError, match=message):
        workload_of(tmp_path, model=model, data=data)


@pytest.mark.hub
@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.extended
def test_a_hub_name_with_fewer_layers(weights, tmp_path):
    model = {"name": "hf", "id": "openai-community/gpt2", "args": {"num_hidden_layers": 1}, "weights": weights}
    theirs = workload_of(tmp_path, model=model, data={"seq_len": 8, "batch_size": 1}).module.transformer
    assert len(theirs.h) == 1
    assert bool(theirs.wte.weight.std() > 0.1) == weights


@pytest.mark.slow
def test_a_folder_is_ranked_and_a_leak_is_wrong(tmp_path):
    tiny("llama").config.save_pretrained(tmp_path / "mine")
    data = {"batch_size": 2, "seq_len": 64, "batching": "packed"}
    config = {"model": {"name": "hf", "id": tmp_path / "mine"}, "data": data, "plugins": [FAULTS]}
    cells = by_backend(tiny_run(tmp_path / "run", **config, sweep={"attention": ["sdpa", "documents_leak"]}))
    assert (cells["sdpa"].status, cells["documents_leak"].status) == ("ok", "wrong")
    assert cells["sdpa"].metrics.mfu > 0


def test_a_mixture_of_experts_counts_its_active_weights(tmp_path):
    def flops(active):
        model = hf("gpt_oss", num_local_experts=4, num_experts_per_tok=active)
        workload = workload_of(tmp_path, model=model, data={"batch_size": 1, "seq_len": 16}, attention="naive")
        return workload.flops(workload.batches(0)[0].lengths)

    tokens, layers, expert = 16, 2, 3 * 128 * 64
    assert flops(3) - flops(1) == 2 * 2 * tokens * layers * expert


def test_lora_trains_the_adapters_alone_on_packed_rows(tmp_path):
    data = {"batch_size": 2, "seq_len": 32, "batching": "packed"}
    workload = workload_of(tmp_path, model=hf("llama") | {"lora": 4}, data=data)
    assert prepare_workload(workload).check.model > 0
    trained = [name for name, x in workload.module.named_parameters() if x.requires_grad]
    assert trained
    assert all("lora_" in name for name in trained)


WHISPER = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 24}
WHISPER |= {
    f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in (("attention_heads", 2), ("ffn_dim", 32))
}
VISION = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 128, "deepstack_visual_indexes": [0]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "args", "task", "kinds"),
    [
        ("whisper", WHISPER, "speech_seq2seq", {"default", "causal", "cross"}),
        (
            "qwen3_vl",
            {"text_config": DECODER, "vision_config": VISION},
            "image_text_to_text",
            {"default", "causal+gqa"},
        ),
    ],
)
@pytest.mark.extended
def test_whole_models_of_sound_and_images(kind, args, task, kinds, tmp_path):
    model = {"name": "hf", "id": kind, "args": args, "task": task}
    workload = workload_of(tmp_path, model=model, data={"batch_size": 2, "seq_len": 32})
    prepared = prepare_workload(workload)
    assert (prepared.left_out, prepared.not_swapped) == (None, [])
    assert {problem.kind for problem in workload.problems()} == kinds


@pytest.mark.slow
@pytest.mark.extended
def test_a_model_that_no_backend_reaches_runs_as_it_is_and_a_refused_part_costs_its_rows(tmp_path):
    bloom = {"name": "hf", "id": "bloom", "args": {"n_layer": 1, "vocab_size": 99}}
    parts = {"bloom": {"model": bloom}, "typo": {"model": hf("llama", num_layers=1)}}
    cells = {(c.part, c.config.attention): c for c in tiny_run(tmp_path, model={"name": "hf"}, parts=parts).cells}
    assert {key: cell.status for key, cell in cells.items()} == {
        ("bloom", "sdpa"): "unsupported",
        ("bloom", "as_is"): "ok",
        ("typo", "sdpa"): "unsupported",
    }
    assert "not_swapped" in [finding.kind for finding in cells["bloom", "as_is"].findings]
    assert "num_hidden_layers" in cells["typo", "sdpa"].reason


def test_as_is_runs_the_attention_that_args_name_and_is_ranked_with_the_others(tmp_path):
    args = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model": {"name": "hf", "id": "llama", "args": args | {"vocab_size": 256}}, "data": {"seq_len": 16}}
    add = [{"attention": "as_is", "model.args.attn_implementation": name} for name in ("eager", "nonsense")]
    cells = cells_of(config | {"sweep": {"attention": ["as_is", "naive"], "add": add}})
    assert {(cell.group, cell.baseline) for cell in cells} == {(cells[0].group, cells[0].id)}

    def implementation(cell):
        workload = make_workload(cell.config, torch.device("cpu"), tmp_path)
        workload.use(workload.backend)
        return workload.module.config._attn_implementation

    assert [implementation(cells[0]), implementation(cells[2])] == ["sdpa", "eager"]
    with pytest.raises(InputError, match="nonsense"):
        implementation(cells[3])
    with pytest.raises(InputError, match="no effect: it is for attention=as_is"):
        cells_of(config, "attention=naive", "model.args.attn_implementation=eager")
