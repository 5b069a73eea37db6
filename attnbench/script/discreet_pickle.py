"""A `pickle_module` for `torch.save`: cloudpickle, with this process's secrets blanked out.

A script's own function, such as a `score_mod`, is stored with the globals that it uses. Those are often its parsed
arguments, with a token among them.
"""

import io
import os
import sys
from typing import IO, Any

import cloudpickle

from attnbench.redaction import secrets_in, spellings


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], protocol: int | None = None) -> None:
        self._file, self._buffer = file, io.BytesIO()
        super().__init__(self._buffer, protocol)

    def dump(self, value: Any) -> None:
        super().dump(value)
        data = self._buffer.getvalue()
        for secret in sorted(spellings(tuple(secrets_in(sys.orig_argv, os.environ))), key=len, reverse=True):
            raw = secret.encode(errors="surrogatepass")
            data = data.replace(raw, b"*" * len(raw))  # a pickle gives each string's length, so that must stay
        self._file.write(data)
