"""Configs as people save them give the cells of the clean one."""

import pytest

from attnbench.errors import InputError
from tests.helpers import cells_of

CLEAN = """\
# Größe
model: gpt2
data: {seq_len: 8192, batch_size: 4096}
train: {lr: 0.0001}
precision: bf16-mixed
sweep:
  attention: [flash_attn]
  compile: [eager]
"""


def ids(tmp_path, raw):
    (tmp_path / "config.yaml").write_bytes(raw)
    return [cell.id for cell in cells_of(tmp_path / "config.yaml")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings(encoding, ending, tmp_path):
    assert ids(tmp_path, CLEAN.replace("\n", ending).encode(encoding)) == ids(tmp_path, CLEAN.encode())


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("0.0001", "1e-4"),
        ("0.0001", '"1e-4"'),
        ("4096", "4_096"),
        ("8192", "8k"),
        ("bf16-mixed", "BF16"),
        ("flash_attn", "flash-attn"),
        ("[flash_attn]", "Flash_Attn"),
        ("[eager]", "off"),
        ("[eager]", "false"),
        ("model: gpt2", "---\nmodel: {name: GPT2, preset: Small}"),
    ],
)
def test_spellings(clean, typed, tmp_path):
    assert ids(tmp_path, CLEAN.replace(clean, typed).encode()) == ids(tmp_path, CLEAN.encode())


@pytest.mark.parametrize(("encoding", "cause"), [("latin-1", "line 1: not valid UTF-8"), ("utf-16-le", "UTF-8")])
def test_an_encoding_that_cannot_be_known_is_named(encoding, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        ids(tmp_path, CLEAN.encode(encoding))
