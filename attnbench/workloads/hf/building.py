"""From a cell's settings to a transformers model with a head that gives a loss."""

import inspect
import re
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig

from attnbench.attention.backend import UnavailableError
from attnbench.config.workloads import OWN_ATTENTION, HfSettings
from attnbench.errors import InputError
from attnbench.settings import did_you_mean

_HEADS: dict[str, Any] = {
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "masked_lm": transformers.AutoModelForMaskedLM,
    "causal_lm": transformers.AutoModelForCausalLM,
    "image_classification": transformers.AutoModelForImageClassification,
}
# These take more than text. They are no default where a head above will do, so that a config keeps its meaning.
_WHOLE_HEADS: dict[str, Any] = {
    "image_text_to_text": transformers.AutoModelForImageTextToText,
    "speech_seq2seq": transformers.AutoModelForSpeechSeq2Seq,
}
_ALL_HEADS = _HEADS | _WHOLE_HEADS


def config_of(settings: HfSettings) -> Any:
    is_a_type = settings.id in CONFIG_MAPPING and not settings.weights and not Path(settings.id).is_dir()
    saved: dict[str, Any] = {"model_type": settings.id} if is_a_type else _saved_config(settings.id)
    if saved.get("model_type") not in CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} has no model type {saved.get('model_type')!r}. "
            "A model with code of its own can be built by a function in your own file",
            key="model.id",
        )
    kind = CONFIG_MAPPING[saved["model_type"]]
    before = kind.from_dict(dict(saved))
    _require_known(before, {key: x for key, x in settings.args.items() if key != OWN_ATTENTION}, "model.args")
    # Given to the constructor and not set afterwards, so that sizes that follow from others follow.
    changed = {kind.attribute_map.get(key, key): value for key, value in settings.args.items()}
    layers_key = kind.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    if isinstance(layers := changed.get(layers_key), int):
        for key, value in saved.items():
            if key.endswith("layer_types") and isinstance(value, list):
                saved[key] = (value * layers)[:layers]
    changed |= {key: saved[key] | x for key, x in changed.items() if key in kind.sub_configs and saved.get(key) and x}
    try:
        config = kind.from_dict(saved | changed)
    except Exception as error:  # its validators raise types of their own
        raise InputError(f"{' '.join(str(error).split())}", key="model.args") from error
    config.use_cache = False
    return config


def _require_known(config: Any, args: dict[str, Any], section: str) -> None:
    for key, value in args.items():
        if isinstance(inner := getattr(config, key, None), PreTrainedConfig) and isinstance(value, dict):
            _require_known(inner, value, f"{section}.{key}")
        elif not hasattr(config, key) and not _is_read(config, key):
            known = [*config.to_dict(), *config.attribute_map]
            message = f"{type(config).__name__} has no such key. {did_you_mean(key, known)}"
            raise InputError(message, key=f"{section}.{key}")


def _is_read(config: Any, key: str) -> bool:
    """Whether the model reads this key, which may be an optional one that its config does not list, as `head_dim`."""
    if key in ("rope_theta", "partial_rotary_factor"):
        return hasattr(config, "rope_parameters")
    reading = re.compile(rf"""(config\.|config, "|kwargs\.(get|pop)\(\s*"){re.escape(key)}\b""")
    files = Path(inspect.getfile(type(config))).parent.glob("[mc]o*_*.py")  # modeling and configuration
    return any(reading.search(file.read_text(encoding="utf-8")) for file in files)


def whole_task_of(config: Any) -> str | None:
    return next((task for task, head in _WHOLE_HEADS.items() if type(config) in head._model_mapping), None)


def _saved_config(name: str) -> dict[str, Any]:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"there is no folder {name}", key="model.id")
    try:
        return PreTrainedConfig.get_config_dict(name)[0]
    except (OSError, ValueError) as error:
        raise InputError(f'cannot read the config of "{name}": {str(error).splitlines()[0]}', key="model.id") from error


def task_of(settings: HfSettings, config: Any) -> str:
    possible = {task: head for task, head in _ALL_HEADS.items() if type(config) in head._model_mapping}
    if settings.task and settings.task not in possible:
        raise InputError(
            f"{config.model_type} has no such head. It has: {', '.join(possible) or 'none'}", key="model.task"
        )
    if not possible:
        raise InputError(
            f"{config.model_type} has none of the heads {', '.join(_ALL_HEADS)}. "
            "Build it with its loss in a function of your own file",
            key="model.id",
        )
    for task, head in possible.items():
        classes = head._model_mapping[type(config)]
        names = {option.__name__ for option in (classes if isinstance(classes, tuple) else [classes])}
        if not settings.task and task in _HEADS and names & set(config.architectures or ()):
            return task
    return settings.task or next(iter(possible))


def model_of(settings: HfSettings, config: Any, task: str) -> Any:
    if task == "causal_lm" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if task == "seq2seq" and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id
    if task == "image_text_to_text":
        _keep_special_tokens_in_the_vocabulary(config)
    try:
        model = _built(settings, config, task)
    except (ImportError, ValueError) as error:
        if OWN_ATTENTION not in settings.args or not re.search("attn_implementation|attention", str(error), re.I):
            raise
        if isinstance(error, ImportError):
            raise UnavailableError("missing", str(error)) from error
        raise InputError(str(error), key=f"model.args.{OWN_ATTENTION}") from error
    if settings.lora is not None:
        _add_adapters(model, settings.lora)
    return model


def _built(settings: HfSettings, config: Any, task: str) -> Any:
    """Build the model with transformers' own attention, since some models cannot be switched to it later."""
    if not settings.weights:
        return _ALL_HEADS[task].from_config(config, dtype="float32")
    try:
        return _ALL_HEADS[task].from_pretrained(settings.id, config=config, dtype="float32")
    except (OSError, RuntimeError) as error:
        message = f'cannot load those of "{settings.id}": {str(error).splitlines()[0]}'
        raise InputError(message, key="model.weights") from error


def _keep_special_tokens_in_the_vocabulary(config: Any) -> None:
    """Where `args` have made that small, its last tokens stand for the image."""
    vocab = config.get_text_config().vocab_size
    for number, name in enumerate(("image_token_id", "vision_start_token_id", "vision_end_token_id"), 1):
        if (getattr(config, name, None) or 0) >= vocab:
            setattr(config, name, vocab - number)


def _add_adapters(model: Any, arguments: dict[str, Any]) -> None:
    try:
        import peft
    except ImportError as error:
        raise UnavailableError("missing", f"model.lora needs peft ({error}): pip install peft") from error
    arguments = {"target_modules": "all-linear"} | arguments
    try:
        peft.inject_adapter_in_model(peft.LoraConfig(**arguments), model)
    except (TypeError, ValueError) as error:
        raise InputError(str(error), key="model.lora") from error
