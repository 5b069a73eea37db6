"""transformers' own GPT-2 and T5 encoder in a bare loop, at the sizes of fastest.yaml, in each promising setting.

python benchmarks/peers.py [gpt2 | t5]

Each setting compiles in a process of its own, side by side, and is then timed alone. It needs a GPU.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection
from statistics import median

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that this process can still fork

import torch
import torch._functorch.config
from torch import Tensor, nn
from transformers import AttentionInterface, GPT2Config, GPT2LMHeadModel, T5Config, T5EncoderModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

DEVICE = "cuda"
SETTINGS = [
    ("gpt2", "sdpa", "reduce-overhead"),
    ("gpt2", "causal_sdpa", "inductor"),
    ("gpt2", "causal_sdpa", "reduce-overhead"),
    ("gpt2", "flash_attention_2", "reduce-overhead"),
    ("t5", "eager", "inductor"),
    ("t5", "sdpa", "inductor"),
    ("t5", "flex_attention", "inductor"),
]
WARM_UP, WINDOWS, SECONDS = 5, 3, 0.5

# Compiled, `sdpa` gets a dense mask. Under a name without a mask function, the same code passes `is_causal`.
AttentionInterface.register("causal_sdpa", sdpa_attention_forward)


def gpt2(attention: str) -> tuple[nn.Module, Callable[[], Tensor]]:
    """With the padded vocabulary and the fused GELU, which are faster than its defaults."""
    config = GPT2Config(
        vocab_size=50304,
        n_layer=12,
        activation_function="gelu_pytorch_tanh",
        use_cache=False,
        attn_implementation=attention,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    )
    model, ids = GPT2LMHeadModel(config), torch.randint(50257, (16, 1024))
    model.loss_type = "ForCausalLM"  # its warning about the default is a graph break
    return model, lambda: model(ids, labels=ids).loss


def t5(attention: str) -> tuple[nn.Module, Callable[[], Tensor]]:
    """With the output layer on 15% of the tokens, as ours has it."""
    sizes = {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": 12}
    model = T5EncoderModel(T5Config(**sizes, dropout_rate=0.0, attn_implementation=attention))
    ids = torch.randint(32128, (4, 4096))
    masked = torch.randperm(ids.shape[1])[: round(0.15 * ids.shape[1])]
    # With the answers in sight, the loss and its gradients would be nearly zero: no fair load for a GPU.
    inputs = ids.index_fill(1, masked, 0)

    def loss() -> Tensor:
        hidden = model(inputs).last_hidden_state[:, masked].flatten(0, 1) * 768**-0.5
        return nn.functional.cross_entropy(hidden @ model.shared.weight.T, ids[:, masked].flatten())

    return model, loss


MODELS = {"gpt2": gpt2, "t5": t5}


def measure(name: str, attention: str, mode: str, parent: Connection) -> None:
    torch.autograd.set_multithreading_enabled(False)
    torch._functorch.config.force_non_lazy_backward_lowering = True
    with torch.device(DEVICE):
        model, loss = MODELS[name](attention)
    loss = torch.compile(loss, mode="default" if mode == "inductor" else mode)
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)

    def step_seconds(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            torch.compiler.cudagraph_mark_step_begin()
            with torch.autocast(DEVICE, torch.bfloat16):
                value = loss()
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    if name == "t5":  # a step needs most of an 80 GB card, so in company it only compiles both passes
        torch.cuda.set_per_process_memory_fraction(0.1)
        with suppress(torch.OutOfMemoryError):
            step_seconds(3)
    else:
        step_seconds(3)
    torch.cuda.empty_cache()
    parent.send("ready")
    parent.recv()
    torch.cuda.set_per_process_memory_fraction(1.0)
    steps = max(3, round(SECONDS / step_seconds(WARM_UP)))
    seconds = median(step_seconds(steps) for _ in range(WINDOWS))
    parent.send(f"{1000 * seconds:.1f} ms, {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


def answer(child: Connection) -> str | None:
    try:
        return str(child.recv())
    except EOFError:
        return None


def main(*names: str) -> None:
    if unknown := set(names) - MODELS.keys():
        sys.exit(f"{', '.join(sorted(unknown))}: choose {' or '.join(MODELS)}.")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    context, children = multiprocessing.get_context("fork"), {}
    for setting in (setting for setting in SETTINGS if not names or setting[0] in names):
        if "flash_attention_2" in setting and not find_spec("flash_attn"):  # transformers would download a kernel
            print(f"{', '.join(setting)}: flash-attn is not installed")
        else:
            children[setting], theirs = context.Pipe()
            context.Process(target=measure, args=(*setting, theirs)).start()
            theirs.close()
    ready = {setting: answer(child) for setting, child in children.items()}
    figures = {}
    for setting, child in children.items():
        if ready[setting]:
            child.send("go")
        figures[setting] = ready[setting] and answer(child)
        print(f"{', '.join(setting)}: {figures[setting] or 'failed, with the error above'}", flush=True)
        answer(child)  # until it has left the GPU
    sys.exit(not all(figures.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
