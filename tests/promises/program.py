"""Uses the public surface that the docs show, and nothing else. Run it in an empty folder.

python program.py commands | notebook | plugins | modules | models | training_script
"""

import csv
import io
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch

import attnbench
from attnbench.attention import Attention, Buckets, Lengths, Neighborhood, Pattern, register

HERE = Path(__file__).parent
QUICK = ["device=cpu", "data.seq_len=32", "measure={trials: 1, seconds: 0.01, min_steps: 2}"]
BACKENDS = {
    *("sdpa", "sdpa_flash", "sdpa_cudnn", "sdpa_efficient", "sdpa_math", "naive", "nested", "torch_varlen", "flex"),
    *("flash_attn", "xformers", "natten", "natten_cutlass", "natten_hopper", "linear_chunked", "fast_transformers"),
    *("fla", "fused_bias", "fused_linear"),
}
FEATURES = {"causal", "window", "padded", "packed", "bias", "mask", "neighborhood", "dropout", "gqa", "cross"}

PLUGIN = """
import torch
from attnbench.attention import register

@register("{name}", supports={{"causal"}})
def attend(q, k, v, plan):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=plan.causal).transpose(1, 2)
"""


def command(*arguments, status=0, program=("-m", "attnbench")):
    done = subprocess.run([sys.executable, *program, *arguments], capture_output=True, text=True)
    assert done.returncode == status, (arguments, done.returncode, done.stderr)
    return done.stdout


def commands():
    assert command("--version").startswith("attnbench ")
    assert "model" in json.loads(command("schema"))["properties"]
    assert "seq_len" in command("schema", "--format", "md")
    command("run", "quickstart", "attention=nonesuch", status=2)
    assert "would run" in command("quickstart", *QUICK, "--dry-run", program=[HERE.parents[1] / "train.py"])

    sweep = "attention=sdpa,naive,fused_linear"
    command("run", "quickstart", *QUICK, sweep, "--shard", "1/2", "--out", "first")
    command("run", "quickstart", *QUICK, sweep, "--shard", "2/2", "--out", "second", "--strict", status=1)
    rows = csv.DictReader(io.StringIO(command("report", "first", "second", "--format", "csv")))
    assert [(row["attention"], row["status"]) for row in rows] == [
        ("sdpa", "ok"),
        ("naive", "ok"),
        ("fused_linear", "unsupported"),
    ]
    command("report", "first", "--out", "first.md")
    assert "| naive |" in Path("first.md").read_text(encoding="utf-8")
    assert "0 regressions" in command("compare", "first", "first", "--fail-slower", "5%", "--run-noise", "1%")

    command("fit", "quickstart", *QUICK[:2], "attention=sdpa", "train.steps=2", "--out", "trained")
    stored = torch.load("trained/training/checkpoint.pt", weights_only=True)
    keys = {"attnbench_format", "step", "config", "model", "optimizer", "schedulers", "precision", "random", "history"}
    assert stored.keys() >= keys
    assert stored["step"] == 2


def notebook():
    config = {"model": {"name": "gpt2", "preset": "tiny", "layers": 1}, "data": {"batch_size": 2}}
    run = attnbench.run(config, *QUICK, "attention=sdpa,naive", out="run")
    assert [row["attention"] for row in run.rows()] == ["sdpa", "naive"]
    assert attnbench.load("run").cells[1].metrics.it_per_s == run.cells[1].metrics.it_per_s > 0
    assert "naive" in run._repr_markdown_()
    try:
        attnbench.run({"model": "gtp2"})
    except attnbench.InputError as error:
        refusal = error
    assert isinstance(refusal, ValueError)
    assert "gpt2" in str(refusal)
    assert str(attnbench.InputError("my own words")) == "my own words"


def plugins():
    Path("mine.py").write_text(PLUGIN.format(name="from_a_file"))
    Path("site/theirs-1.dist-info").mkdir(parents=True)
    Path("site/theirs.py").write_text(PLUGIN.format(name="from_a_package"))
    Path("site/theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    Path("site/theirs-1.dist-info/entry_points.txt").write_text("[attnbench.backends]\nfrom_a_package = theirs\n")
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path("site").resolve()), os.environ.get("PYTHONPATH", "")])
    lines = command("backends", "--plugin", "mine.py").splitlines()[2:]
    statuses = dict(line.split()[:2] for line in lines if not line.startswith(" "))
    assert statuses.keys() >= BACKENDS
    assert statuses["from_a_file"] == statuses["from_a_package"] == "ok"
    assert "--check" in command("backends", "--help")
    command("run", "quickstart", *QUICK, "plugins=mine.py", "attention=from_a_file,from_a_package", "--strict")


def modules():
    plans = []

    @register("formula", supports=FEATURES)
    def formula(q, k, v, plan):
        plans.append(plan)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * plan.scale + (0 if plan.bias is None else plan.bias)
        if plan.mask is not None:
            scores = scores.masked_fill(~plan.mask, float("-inf"))
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)

    register("only_linear", only="linear")(formula)
    q, k, v = torch.randn(3, 2, 12, 2, 8)
    near = Neighborhood(grid=(3, 4), kernel=(2, 3), dilation=(1, 1), stride=(1, 1), causal=(False, False))
    cases = [
        (Pattern(causal=True, window=3, scale=0.5, dropout=0.0), {"lengths": Lengths.packed([[5, 7], [12]], 12)}),
        (Pattern(score="softmax"), {"lengths": Lengths.padded([12, 12], 12)}),
        (Pattern(neighborhood=near), {"lengths": Lengths.fixed(2, 12)}),
        (Pattern(bias=Buckets(count=8, max_distance=16)), {"bias": torch.randn(8, 2)}),
        (
            Pattern(bias="dense", masked=True),
            {"bias": torch.randn(1, 2, 12, 12), "mask": torch.eye(12)[None, None] > 0},
        ),
    ]
    of_the_cases = []
    for pattern, extras in cases:
        module = Attention(pattern, backend="naive")
        expected = module(q, k, v, **extras)
        attnbench.use(module, "formula")
        torch.testing.assert_close(module(q, k, v, **extras), expected)
        of_the_cases.append(plans[-1])  # the earlier ones are the check's

    plan = of_the_cases[0]
    assert (plan.causal, plan.window, plan.scale, plan.dropout, plan.pattern) == (True, 3, 0.5, 0.0, cases[0][0])
    assert (plan.cu_seqlens.dtype, plan.cu_seqlens[:4].tolist()) == (torch.int32, [0, 5, 12, 24])
    assert plan.max_seqlen >= 12
    assert of_the_cases[2].pattern.neighborhood.grid == (3, 4)
    changed = replace(plan, cu_seqlens=plan.cu_seqlens[:2], max_seqlen=5, causal=False, scale=1.0, mask=None, bias=None)
    assert (changed.cu_seqlens.tolist(), changed.max_seqlen, changed.causal) == ([0, 5], 5, False)


def models():
    from attnbench.models import gpt2, performer, t5, video
    from attnbench.models.layers import plan_for

    ids, lengths = torch.randint(100, (2, 16)), Lengths.fixed(2, 16)
    positions, masked = torch.arange(16).expand(2, -1), torch.tensor([[1, 5], [2, 3]])
    clips = torch.zeros(2, 8, 48, 64, 3, dtype=torch.uint8)
    built = [
        (gpt2.build(gpt2.GPT2Settings(preset="tiny"), 16), gpt2.GPT2, (ids, positions, ids), lengths),
        (t5.build(t5.T5Settings(preset="tiny"), 16), t5.T5Encoder, (ids, positions, masked, ids[:, :2]), lengths),
        (
            performer.build(performer.PerformerSettings(preset="tiny"), 16),
            performer.Performer,
            (ids, positions, ids),
            lengths,
        ),
        (
            video.build(video.VideoSettings(preset="tiny"), None),
            video.VideoTransformer,
            (clips, torch.tensor([0, 1])),
            Lengths.fixed(2, 192),
        ),
    ]
    for model, kind, inputs, shape in built:
        assert isinstance(model, kind)
        attnbench.use(model, "naive")
        model(*inputs, plan=plan_for(model, model.problem, shape)).backward()
        assert all(weight.grad is not None for weight in model.blocks.parameters())
        assert model.flops(shape) > 0
    assert built[0][0].logits(ids).shape == (2, 16, 512)
    assert built[1][0].encode(ids, [16, 9]).shape == (2, 16, 128)


def training_script():
    import lightning
    import transformers

    class Llama(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
            self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=64))

        def training_step(self, batch):
            return self.model(**batch, labels=batch["input_ids"], use_cache=False).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    model = Llama()
    attnbench.use(model, "naive")
    throughput = attnbench.Throughput(every=2, warmup=1, tokens=lambda batch: 7, flops=lambda batch: 1e6)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[throughput], **quiet)
    trainer.fit(model, torch.utils.data.DataLoader([{"input_ids": torch.randint(64, (8,))}] * 4))
    (figures,) = throughput.history
    assert figures.keys() >= {"step", "it_per_s", "tokens_per_s", "mfu", "peak_memory_bytes"}
    assert abs(figures["tokens_per_s"] / figures["it_per_s"] - 7) < 1e-6


if __name__ == "__main__":
    for part in sys.argv[1:]:
        globals()[part]()
