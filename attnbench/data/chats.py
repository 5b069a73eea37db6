"""Turns a chat into text, with a line `role: content` for each message.

It reads the messages of OpenAI, Anthropic, Gemini and ShareGPT. Tool calls and their results are written as JSON.
"""

import json
from typing import Any

from attnbench.errors import InputError

CHAT_KEYS = ("messages", "conversations", "conversation", "contents")
# What a record holds beside its messages, and a model reads before them. Each key has the role that it is given.
PREAMBLES = {
    "system": "system",
    "system_prompt": "system",
    "system_instruction": "system",
    "systemInstruction": "system",
    "tools": "tools",
    "functions": "tools",
}
_ROLES = ("role", "from", "speaker", "author")
_TEXTS = ("reasoning_content", "reasoning", "thinking", "content", "value", "text", "parts", "message", "refusal")
_CALLS = ("tool_calls", "function_call", "function_calls")
_LABELS = ("name", "id", "weight")
_MEDIA = {
    *("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url"),
    *("inline_data", "inlineData", "file_data", "fileData"),
}


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(map(_role_of, value))


def chat_text(messages: list[dict[str, Any]], record: dict[str, Any], where: str) -> str:
    """`record` is the object that holds the messages, and `where` is its place, for errors."""
    lines = [f"{role}: {text}\n" for key, role in PREAMBLES.items() if (text := _content(record.get(key)))]
    for number, message in enumerate(map(_without_nulls, messages), 1):
        pieces = [_content(message[key]) for key in _TEXTS if key in message]
        pieces += [_as_json(message[key]) for key in _CALLS if message.get(key)]
        unread = [key for key, value in message.items() if value and key not in (*_ROLES, *_LABELS)]
        if unread and not pieces:
            raise InputError(
                f"{where}: message {number} has no text under a known key. "
                f'It has: {", ".join(unread)}. Rename the key of its text to "content"'
            )
        # Some exports hold one text under two keys.
        text = "\n".join(dict.fromkeys(filter(None, pieces)))
        lines.append(f"{_role_of(message)}: {text}\n")
    return "".join(lines)


def _role_of(message: Any) -> str | None:
    if not isinstance(message, dict):
        return None
    return next((message[key] for key in _ROLES if message.get(key) and isinstance(message[key], str)), None)


def _content(value: Any) -> str:
    """The text of a string, a part or a list of parts. A part of any other kind than text or media is kept as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list):
        return "".join(map(_content, value))
    if isinstance(value, dict):
        part = _without_nulls(value)
        if keys := [key for key in _TEXTS if key in part]:
            return "".join(_content(part[key]) for key in keys)
        if not part or _MEDIA & {str(part.get("type")), *part}:
            return ""
    return _as_json(value)


def _as_json(value: Any) -> str:
    return json.dumps(_without_nulls(value), ensure_ascii=False, default=str)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each message the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
