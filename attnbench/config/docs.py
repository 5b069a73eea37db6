"""The config keys for editors (a JSON Schema) and for readers (docs/config-keys.md), both from the settings' types."""

import json
from collections.abc import Iterator
from typing import Any

from attnbench.attention.catalog import AS_IS, BEST, BUILT_IN
from attnbench.config.schema import LAYOUT_KEYS, CellConfig, RunSettings
from attnbench.models.settings import MODELS

_SECTIONS = {
    "data": "DataSettings",
    "data.lengths": "Distribution",
    "train": "TrainSettings",
    "compile": "CompileSettings",
    "measure": "MeasureSettings",
    **{f"model ({name})": settings.__name__ for name, settings in MODELS.items()},
    "model (hf)": "HfSettings",
    "model (your own)": "OwnSettings",
    "op": "OpSettings",
    "script": "ScriptSettings",
}


def _strict_schema() -> dict[str, Any]:
    cell, run = CellConfig.model_json_schema(), RunSettings.model_json_schema()
    own = {key: {"description": text} for key, text in LAYOUT_KEYS.items()}
    return {"properties": cell["properties"] | run["properties"] | own, "$defs": cell["$defs"] | run["$defs"]}


def json_schema() -> dict[str, Any]:
    """Give a schema that enforces the keys and only suggests values, since a value has many spellings."""
    schema = _strict_schema()
    schema["properties"]["attention"]["examples"] = [*BUILT_IN, "all", AS_IS, BEST]

    def section(name: str) -> dict[str, Any]:
        properties = {key: lenient(value) for key, value in schema["$defs"][name]["properties"].items()}
        return {"properties": properties, "patternProperties": {r"\.": {}}, "additionalProperties": False}

    def lenient(value: dict[str, Any]) -> dict[str, Any]:
        result = {key: value[key] for key in ("description", "examples") if key in value}
        if sections := [section(name) for name in _references(value) if "properties" in schema["$defs"][name]]:
            return result | {"anyOf": sections}
        examples = {"examples": choices} if (choices := _choices(value)) else {}
        return result | examples | ({"default": value["default"]} if "default" in value else {})

    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "attnbench config",
        "type": "object",
        "properties": {key: lenient(value) for key, value in schema["properties"].items()},
        "patternProperties": {r"\.": {}},
        "additionalProperties": False,
    }


def _alternatives(value: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield value
    for option in (*value.get("anyOf", ()), *value.get("oneOf", ())):
        yield from _alternatives(option)


def _references(value: dict[str, Any]) -> list[str]:
    return [option["$ref"].rpartition("/")[2] for option in _alternatives(value) if "$ref" in option]


def _choices(value: dict[str, Any]) -> list[Any]:
    options = list(_alternatives(value))
    found = [x for option in options for x in option.get("enum", [option["const"]] if "const" in option else [])]
    return [*found, True, False] if any(option.get("type") == "boolean" for option in options) else found


def keys_page() -> str:
    schema = _strict_schema()
    lines = [
        "# Config keys",
        "",
        "Made by `attnbench schema --format md`. [Configs](config.md) says how they combine.",
        "",
    ]
    top = {key: value for key, value in schema["properties"].items() if not _references(value)}
    sections = {title: schema["$defs"][name]["properties"] for title, name in _SECTIONS.items()}
    for title, properties in ({"Top level": top} | sections).items():
        lines += [f"## {title}", "", "| key | default | meaning |", "|---|---|---|"]
        presets = MODELS[name].presets if (name := title[7:-1]) in MODELS else {}
        for key, value in properties.items():
            default = "" if value.get("default") is None else f"`{json.dumps(value['default']).strip(chr(34))}`"
            default = "`small`" if key == "preset" else "the preset's" if key in presets.get("small", ()) else default
            choices = [f"`{choice}`" for choice in _choices(value) if isinstance(choice, str)]
            listed = f"{', '.join(choices)}. " if len(choices) > 1 else ""
            if text := value.get("description"):
                lines.append(f"| `{key}` | {default} | {listed}{' '.join(text.split())} |")
        sizes = [
            f"- `{preset}`: {', '.join(f'{k} {v}' for k, v in values.items())}" for preset, values in presets.items()
        ]
        lines += ["", "Presets:", "", *sizes, ""] if sizes else [""]
    return "\n".join(lines)
