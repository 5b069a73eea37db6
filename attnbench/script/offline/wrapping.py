"""Replaces a library's function with one of ours, which gets the original to call."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Tell = Callable[[str], None]

S3 = "uploads to S3"
GCS = "uploads to GCS"
HUB = "uploads to the Hugging Face hub"


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make a call of the function or method `owner.name` call `wrapper(original, *arguments, **named)`."""
    original = getattr(owner, name)

    def wrapped(*arguments: Any, **named: Any) -> Any:
        return wrapper(original, *arguments, **named)

    async def awaited(*arguments: Any, **named: Any) -> Any:
        return await wrapper(original, *arguments, **named)

    # fsspec makes its blocking methods only of those that it recognises as coroutine functions.
    setattr(owner, name, functools.wraps(original)(awaited if inspect.iscoroutinefunction(original) else wrapped))


def edit_arguments(owner: Any, name: str, edit: Callable[[dict[str, Any]], None]) -> None:
    """Let `edit` change each call's arguments. It sees them all by name, also defaults and those given by position."""

    def edited(original: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        call = bind(original, *arguments, **named)
        edit(call.arguments)
        return original(*call.args, **call.kwargs)

    wrap(owner, name, edited)


def bind(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> inspect.BoundArguments:
    call = inspect.signature(function).bind(*arguments, **named)
    call.apply_defaults()
    return call
