"""From a cell's settings to a transformers model with a head that gives a loss."""

from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig

from attnbench.config.workloads import HfSettings
from attnbench.errors import InputError
from attnbench.settings import did_you_mean

_HEADS: dict[str, Any] = {
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "masked_lm": transformers.AutoModelForMaskedLM,
    "causal_lm": transformers.AutoModelForCausalLM,
    "image_classification": transformers.AutoModelForImageClassification,
}


def config_of(settings: HfSettings) -> Any:
    saved: dict[str, Any] = {"model_type": settings.id} if _is_a_type(settings) else _saved_config(settings.id)
    if saved.get("model_type") not in CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} has no model type {saved.get('model_type')!r}. "
            "A model with code of its own can be built by a function in your own file",
            key="model.id",
        )
    kind = CONFIG_MAPPING[saved["model_type"]]
    before = kind.from_dict(dict(saved))
    known = [*before.to_dict(), *kind.attribute_map]
    for key in settings.args:
        if not hasattr(before, key):
            raise InputError(f"{kind.__name__} has no such key. {did_you_mean(key, known)}", key=f"model.args.{key}")
    # Given to the constructor and not set afterwards, so that sizes that follow from others follow.
    changed = {kind.attribute_map.get(key, key): value for key, value in settings.args.items()}
    layers_key = kind.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    if isinstance(layers := changed.get(layers_key), int):
        for key, value in saved.items():
            if key.endswith("layer_types") and isinstance(value, list):
                saved[key] = (value * layers)[:layers]
    try:
        config = kind.from_dict(saved | changed)
    except Exception as error:  # its validators raise types of their own
        raise InputError(f"{' '.join(str(error).split())}", key="model.args") from error
    config.use_cache = False
    return config


def _is_a_type(settings: HfSettings) -> bool:
    return settings.id in CONFIG_MAPPING and not settings.weights and not Path(settings.id).is_dir()


def _saved_config(name: str) -> dict[str, Any]:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"there is no folder {name}", key="model.id")
    try:
        return PreTrainedConfig.get_config_dict(name)[0]
    except (OSError, ValueError) as error:
        raise InputError(f'cannot read the config of "{name}": {str(error).splitlines()[0]}', key="model.id") from error


def task_of(settings: HfSettings, config: Any) -> str:
    possible = {task: head for task, head in _HEADS.items() if type(config) in head._model_mapping}
    if settings.task and settings.task not in possible:
        raise InputError(
            f"{config.model_type} has no such head. It has: {', '.join(possible) or 'none'}", key="model.task"
        )
    if not possible:
        raise InputError(
            f"{config.model_type} has none of the heads {', '.join(_HEADS)}. "
            "Build it with its loss in a function of your own file",
            key="model.id",
        )
    for task, head in possible.items():
        classes = head._model_mapping[type(config)]
        names = {option.__name__ for option in (classes if isinstance(classes, tuple) else [classes])}
        if not settings.task and names & set(config.architectures or ()):
            return task
    return settings.task or next(iter(possible))


def model_of(settings: HfSettings, config: Any, task: str) -> Any:
    if task == "causal_lm" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if task == "seq2seq" and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id
    options = {"attn_implementation": "eager", "dtype": "float32"}
    if not settings.weights:
        return _HEADS[task].from_config(config, **options)
    try:
        return _HEADS[task].from_pretrained(settings.id, config=config, **options)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f'cannot load those of "{settings.id}": {str(error).splitlines()[0]}', key="model.weights"
        ) from error
