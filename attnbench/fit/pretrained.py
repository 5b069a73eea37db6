"""The built-in models from transformers' weights, and back."""

from typing import Any

import torch
from torch import Tensor

from attnbench.models.gpt2 import GPT2
from attnbench.models.settings import GPT2Settings, PatternKeys, T5Settings
from attnbench.models.t5 import T5Encoder

_GPT2_BLOCK = {
    "attention_norm": "ln_1",
    "attention.qkv": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}
_T5_SIZES = {
    "layers": "num_layers",
    "heads": "num_heads",
    "width": "d_model",
    "vocab": "vocab_size",
    "head_dim": "d_kv",
    "mlp_width": "d_ff",
    "activation": "feed_forward_proj",
    "buckets": "relative_attention_num_buckets",
    "max_distance": "relative_attention_max_distance",
}
_T5_BLOCK = {
    "attention_norm": ["0.layer_norm"],
    "qkv": ["0.SelfAttention.q", "0.SelfAttention.k", "0.SelfAttention.v"],
    "out": ["0.SelfAttention.o"],
    "mlp_norm": ["1.layer_norm"],
    "up": ["1.DenseReluDense.wi", "1.DenseReluDense.wi_0", "1.DenseReluDense.wi_1"],  # the first, or the other two
    "down": ["1.DenseReluDense.wo"],
}


def load_gpt2(source: Any) -> GPT2:
    """Load GPT-2 from a hub name, a folder or a `GPT2LMHeadModel`. The result has no dropout."""
    from transformers import GPT2LMHeadModel

    theirs = source if isinstance(source, torch.nn.Module) else GPT2LMHeadModel.from_pretrained(source)
    config: Any = theirs.config
    _require(
        config,
        model_type=("gpt2",),
        activation_function=("gelu_new", "gelu_pytorch_tanh"),
        n_inner=(None, 4 * getattr(config, "n_embd", 0)),
        layer_norm_epsilon=(1e-5,),
        scale_attn_weights=(True,),
        scale_attn_by_inverse_layer_idx=(False,),
        add_cross_attention=(False,),
        tie_word_embeddings=(True,),
    )
    sizes = {"layers": config.n_layer, "heads": config.n_head, "width": config.n_embd, "vocab": config.vocab_size}
    model = GPT2(GPT2Settings.model_validate(sizes), config.n_positions)
    _copy_into(model, gpt2_tensors(dict(theirs.named_parameters()), config.n_layer))
    return model


def gpt2_tensors(theirs: dict[str, Tensor], layers: int) -> dict[str, Tensor]:
    """Their weights (or gradients) under our names and in our layout."""
    ours = {"vocabulary.weight": theirs["transformer.wte.weight"], "positions.weight": theirs["transformer.wpe.weight"]}
    modules = {f"blocks.{n}.{our}": f"h.{n}.{their}" for n in range(layers) for our, their in _GPT2_BLOCK.items()}
    for our, their in (modules | {"norm": "ln_f"}).items():
        ours[f"{our}.weight"] = theirs[f"transformer.{their}.weight"].t()  # they store linear weights transposed
        ours[f"{our}.bias"] = theirs[f"transformer.{their}.bias"]
    return ours


def load_t5(source: Any) -> T5Encoder:
    """Load T5's encoder from a hub name, a folder or a `T5EncoderModel`. The result has no dropout."""
    from transformers import T5EncoderModel

    theirs = source if isinstance(source, torch.nn.Module) else T5EncoderModel.from_pretrained(source)
    config: Any = theirs.config
    _require(config, model_type=("t5",), feed_forward_proj=("relu", "gated-gelu"), layer_norm_epsilon=(1e-6,))
    sizes = {key: getattr(config, name) for key, name in _T5_SIZES.items()}
    model = T5Encoder(T5Settings.model_validate(sizes))
    _copy_into(model, t5_tensors(dict(theirs.named_parameters(remove_duplicate=False)), config.num_layers))
    return model


def t5_tensors(theirs: dict[str, Tensor], layers: int) -> dict[str, Tensor]:
    """Their weights (or gradients) under our names and in our layout."""
    return {name: torch.cat(parts) for name, parts in _t5_parts(theirs, layers).items()}


def _t5_parts(theirs: dict[str, Any], layers: int) -> dict[str, list[Tensor]]:
    """Each of our tensors is some of theirs, one above the other."""
    ours = {
        "vocabulary.weight": [theirs["encoder.embed_tokens.weight"]],
        "bias_table": [theirs["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]],
        "norm.weight": [theirs["encoder.final_layer_norm.weight"]],
    }
    for n in range(layers):
        for our, parts in _T5_BLOCK.items():
            names = [f"encoder.block.{n}.layer.{part}.weight" for part in parts]
            ours[f"blocks.{n}.{our}.weight"] = [theirs[name] for name in names if name in theirs]
    return ours


def copy_from(source: Any, model: Any) -> None:
    """transformers' weights into a GPT-2 or a T5 encoder that has their sizes."""
    loaded = load_gpt2(source) if isinstance(model, GPT2) else load_t5(source)
    theirs, ours = _function_of(loaded.settings), _function_of(model.settings)
    if needed := [f"model.{key}={value}" for key, value in theirs.items() if value != ours[key]]:
        raise ValueError(f"{source} needs {' '.join(needed)}")
    tensors = {name: x[: len(model.get_parameter(name))] for name, x in loaded.named_parameters()}
    _copy_into(model, dict(model.named_parameters()) | tensors)  # sinks, which theirs lacks, keep their first values


def _function_of(settings: Any) -> dict[str, Any]:
    sizes = settings.model_dump(exclude={"preset", "dropout", "window", *PatternKeys.model_fields})
    implied = {"kv_heads": settings.heads, "mlp_width": 4 * settings.width}
    return {key: implied.get(key) if value is None else value for key, value in sizes.items()}


def their_config(model: Any) -> Any:
    """Raises ValueError if transformers has no model that computes the same."""
    from transformers import GPT2Config, T5Config

    kind, ours = type(model), getattr(model, "settings", None)
    plain = not any(getattr(ours, key, None) for key in ("window", *PatternKeys.model_fields))
    if isinstance(ours, GPT2Settings) and plain and ours.kv_heads in (None, ours.heads):
        options: dict[str, Any] = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), ours.dropout)
        options |= {"n_layer": ours.layers, "n_head": ours.heads, "n_embd": ours.width, "vocab_size": ours.vocab}
        options |= dict.fromkeys(("bos_token_id", "eos_token_id"), ours.vocab - 1)
        return GPT2Config(**options, n_positions=model.positions.num_embeddings)
    if isinstance(ours, T5Settings) and ours.position == "bias":
        sizes: Any = _function_of(ours) | {"activation": ours.activation.replace("_", "-"), "dropout": ours.dropout}
        return T5Config(**{theirs: sizes[key] for key, theirs in (_T5_SIZES | {"dropout": "dropout_rate"}).items()})
    raise ValueError(
        f"transformers has no model like this {kind.__name__}. "
        "It has GPT-2 with plain causal attention and no `kv_heads`, and T5 with `position: bias`"
    )


@torch.no_grad()
def to_transformers(model: Any, weights: dict[str, Tensor]) -> Any:
    """A `GPT2LMHeadModel` or a `T5EncoderModel` with `weights`, which are a state dict of `model`."""
    from transformers import GPT2LMHeadModel, T5EncoderModel

    config = their_config(model)
    theirs: Any = GPT2LMHeadModel(config) if isinstance(model, GPT2) else T5EncoderModel(config)
    named = dict(theirs.named_parameters(remove_duplicate=False))
    if isinstance(model, GPT2):
        homes = {name: [view] for name, view in gpt2_tensors(named, model.settings.layers).items()}
    else:
        homes = _t5_parts(named, model.settings.layers)
    for name, parts in homes.items():
        start = 0
        for part in parts:
            part.copy_(weights[name][start : start + len(part)])
            start += len(part)
    return theirs.eval()


def _require(config: Any, **allowed: tuple[object, ...]) -> None:
    for key, values in allowed.items():
        if (value := getattr(config, key, None)) not in values:
            raise ValueError(f"cannot load a model with {key}={value!r}; ours has {values[0]!r}")


@torch.no_grad()
def _copy_into(model: torch.nn.Module, tensors: dict[str, Tensor]) -> None:
    for name, parameter in model.named_parameters():
        # Our embedding tables can have spare rows.
        parameter[: len(tensors[name])] = tensors[name]
