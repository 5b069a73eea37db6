"""A training script whose flags give it the habits of other people's."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
for flag in ("compile", "checkpoint", "two_optimizers", "padded", "no_optimizer", "evaluate", "hang"):
    parser.add_argument(f"--{flag}", action="store_true")
for flag, default in (("steps", 100_000), ("ctx", 32), ("accumulate", 1), ("fail_at", -1), ("status", 0)):
    parser.add_argument(f"--{flag}", type=int, default=default)
parser.add_argument("--may_break", action="store_true", help="compile without fullgraph")
for flag in ("inductor", "cuda", "cuda_graphs"):
    parser.add_argument(f"--{flag}", action="store_true")
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--by_hand", action="store_true", help="call SDPA's math kernel")
parser.add_argument("--write")
parser.add_argument("--daemon", help="start a process with this word, in a session of its own")
args = parser.parse_args()
ROWS, WIDTH = 4, args.width
DEVICE, DTYPE = ("cuda", torch.bfloat16) if args.cuda else ("cpu", torch.float32)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if args.by_hand:
            with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
                y = scaled_dot_product_attention(q, k, v, mask, args.dropout, is_causal=mask is None)
        else:
            y = scaled_dot_product_attention(q, k, v, mask, args.dropout, is_causal=mask is None)
        return x + self.out(y.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x, mask):
        for block in self.blocks:
            x = checkpoint(block, x, mask, use_reentrant=False) if args.checkpoint else block(x, mask)
        return x.square().mean()


def batch():
    real = torch.arange(args.ctx) < torch.tensor([args.ctx, args.ctx // 2] * (ROWS // 2))[:, None]
    return torch.randn(ROWS, args.ctx, WIDTH, device=DEVICE, dtype=DTYPE), real[:, None, None] if args.padded else None


if args.daemon:
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", args.daemon], start_new_session=True)
if args.write:
    Path(args.write).write_text(f"wandb is {os.environ.get('WANDB_MODE')}")
print("the script has started", flush=True)
if args.hang:
    time.sleep(600)
torch.manual_seed(0)
model = Model().to(DEVICE, DTYPE)
parts = list(model.blocks) if args.two_optimizers else [] if args.no_optimizer else [model]
optimizers = [torch.optim.AdamW(part.parameters(), lr=1e-4) for part in parts]
if "RANK" in os.environ:
    torch.distributed.init_process_group("nccl" if args.cuda else "gloo")
    model = nn.parallel.DistributedDataParallel(model)
compiler = {"mode": "reduce-overhead" if args.cuda_graphs else None} if args.inductor else {"backend": "aot_eager"}
loss_of = torch.compile(model, **compiler, fullgraph=not args.may_break) if args.compile else model

for step in range(args.steps):
    assert step != args.fail_at, "the data has run out"
    if args.evaluate and step % 4 == 0:
        model.eval()
        with torch.no_grad():
            loss_of(*batch())
        time.sleep(0.5)
        model.train()
    for _ in range(args.accumulate):
        loss = loss_of(*batch())
        loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    if args.steps < 10:
        print(f"loss {loss.item():.6f} then {torch.rand(()).item():.6f}")
sys.exit(args.status)
