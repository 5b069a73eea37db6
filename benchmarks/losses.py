"""Run a training script, and print its mean loss over each hundred backward passes.

    python benchmarks/losses.py train.py --steps 500
    attnbench exec runs/train precision=bf16-mixed -- python benchmarks/losses.py train.py --steps 500

Scripts log at different rates, and some print only a running average, so the loss is read where `backward` is called.
`--dropout_seed=N`, before the script, draws other dropout on a GPU from the second pass on, and changes nothing else.
"""

import argparse
import runpy
import sys
from pathlib import Path
from typing import Any

import torch

_PASSES = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dropout_seed", type=int)
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    backward, losses = torch.Tensor.backward, list[torch.Tensor]()

    def with_its_loss_kept(loss: torch.Tensor, *arguments: Any, **named: Any) -> None:
        losses.append(loss.detach().float().clone())
        backward(loss, *arguments, **named)
        if len(losses) == 1 and given.dropout_seed is not None:
            torch.cuda.manual_seed_all(given.dropout_seed)
        if len(losses) % _PASSES == 0:
            mean = torch.stack(losses[-_PASSES:]).mean()
            print(f"passes {len(losses) - _PASSES + 1} to {len(losses)}: mean loss {mean:.4f}", file=sys.stderr)

    torch.Tensor.backward = with_its_loss_kept
    sys.argv = [given.script, *given.arguments]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
