import json
from collections import Counter

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench.config.data import DataSettings
from attnbench.data.rows import pack
from attnbench.data.sources import token_batches
from attnbench.errors import InputError
from attnbench.models.fast.loss import IGNORE

DOCUMENTS = ["Größe, and\nanother line", "x", "a third one\u2028that is longer than the others are"]


@pytest.fixture
def batches(tmp_path):
    def make(path=None, objective="next", seed=0, vocab=512, **data):
        data = {"name": "text", "seq_len": 64, "batch_size": 6, "path": path and str(path)} | data
        return token_batches(DataSettings(**data), vocab, objective, seed, tmp_path / ".cache")

    return make


def documents_of(batch):
    for ids, sizes in zip(batch.tensors["input_ids"], batch.lengths.rows, strict=True):
        yield from (bytes(part.tolist()) for part in ids[: sum(sizes)].split(sizes))


def jsonl(path, ending="\n", encoding="utf-8"):
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in DOCUMENTS]
    path.write_bytes(ending.join(lines).encode(encoding))
    return path


def test_the_default_text_is_python_and_each_label_is_the_next_token(batches):
    batch = batches(seq_len=1024)[0]
    assert b"self" in b"".join(documents_of(batch))
    assert torch.equal(batch.tensors["labels"][:, :-1], batch.tensors["input_ids"][:, 1:])


def test_a_batch_depends_on_seed_and_index_alone(batches):
    def ids(seed, index):
        return batches(seed=seed, batching="packed", seq_len=512)[index].tensors["input_ids"]

    assert torch.equal(ids(1, 300), ids(1, 300))
    assert not torch.equal(ids(1, 300), ids(2, 300))
    assert not torch.equal(ids(1, 300), ids(1, 301))


@pytest.mark.parametrize("batching", ["padded", "packed"])
def test_positions_restart_and_no_label_crosses_a_boundary(batches, batching, tmp_path):
    batch = batches(jsonl(tmp_path / "a.jsonl"), batching=batching, batch_size=128)[0]
    assert set(documents_of(batch)) == {text.encode() for text in DOCUMENTS}
    for number, sizes in enumerate(batch.lengths.rows):
        ids, positions, labels = (batch.tensors[name][number] for name in ("input_ids", "positions", "labels"))
        assert positions[: sum(sizes)].tolist() == [n for size in sizes for n in range(size)]
        expected = [label for part in ids[: sum(sizes)].split(sizes) for label in [*part[1:].tolist(), IGNORE]]
        assert labels.tolist() == expected + [IGNORE] * (64 - sum(sizes))


def test_padded_and_packed_batches_hold_the_same_documents(batches):
    packed, padded = (batches(batching=batching, seq_len=512, batch_size=1) for batching in ("packed", "padded"))
    rows = len(packed.packed.chunk(0))
    assert Counter(text for index in range(rows) for text in documents_of(packed[index])) == Counter(
        text for index in range(packed.packed.chunk_size) for text in documents_of(padded[index])
    )


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 50), min_size=1, max_size=40))
def test_packing_keeps_every_document_and_leaves_at_most_one_row_half_empty(lengths):
    rows = pack(list(enumerate(lengths)), 50)
    assert sorted(document for row in rows for document in row) == list(enumerate(lengths))
    filled = [sum(length for _, length in row) for row in rows]
    assert max(filled) <= 50
    assert sum(size <= 25 for size in filled) <= 1


def test_lengths_from_a_list_and_from_a_distribution(batches):
    assert batches(batching="padded", lengths=[5, 0, 64])[0].lengths.rows == ((5,), (0,), (64,)) * 2
    spread = {"distribution": "lognormal", "median": 20, "min": 3}
    lengths = batches(batching="padded", lengths=spread, batch_size=200)[0].lengths.documents
    assert (min(lengths), np.median(lengths), max(lengths)) == (3, 20, 64)


def test_masking_hides_only_real_tokens_and_keeps_them_as_labels(batches):
    plain, batch = (batches(objective=objective, batching="padded")[3] for objective in ("next", "masked"))
    for number, (length,) in enumerate(batch.lengths.rows):
        labels = batch.tensors["labels"][number]
        places = batch.tensors["masked"][number][labels != IGNORE]
        assert len(places) == np.ceil(0.15 * length)
        assert places.max() < length
        assert torch.equal(plain.tensors["input_ids"][number, places], labels[labels != IGNORE])
        assert (batch.tensors["input_ids"][number, places] == 511).all()


@pytest.mark.parametrize(("ending", "encoding"), [("\r\n", "utf-8-sig"), ("\n\n \n", "utf-8"), ("\r\n", "utf-16")])
def test_files_as_people_save_them(batches, ending, encoding, tmp_path):
    clean = batches(jsonl(tmp_path / "clean.jsonl")).corpus
    typed = batches(jsonl(tmp_path / "typed.jsonl", ending, encoding)).corpus
    assert (typed.tokens.tolist(), typed.bounds.tolist()) == (clean.tokens.tolist(), clean.bounds.tolist())


def test_a_folder_is_its_visible_files(batches, tmp_path):
    for name, text in {"b/c.txt": "two\r\n", "a.md": "one", ".git/HEAD": "no"}.items():
        (tmp_path / "texts" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "texts" / name).write_bytes(text.encode())
    assert set(documents_of(batches(tmp_path / "texts", batching="padded")[0])) == {b"one", b"two\n"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2: not valid JSON"),
        ("a.jsonl", b'{"content": "a"}', 'line 1: no text under "text". It has: content'),
        ("a.txt", b"", "holds no text"),
        ("a.txt", b"short", "5 tokens, and one row needs 65"),
        ("a.txt", b"caf\xe9", "not valid UTF-8"),
        ("a.bin", b"odd", "no list of uint16"),
        ("a.bin", b"\xff" * 400, "token 65535, but the model's vocabulary has 512"),
    ],
)
def test_bad_data_names_its_cause(batches, name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        batches(tmp_path / name)[0]


def test_a_10_gb_token_file_is_mapped_and_not_read(batches, tmp_path):
    with (tmp_path / "tokens.bin").open("wb") as file:
        file.truncate(10**10)
    before = psutil.Process().memory_info().rss
    source = batches(tmp_path / "tokens.bin", batching="packed")
    assert source[0].lengths.tokens
    assert len(source.corpus.tokens) == 5 * 10**9
    assert psutil.Process().memory_info().rss - before < 200 << 20


@pytest.mark.hub
def test_a_transformers_tokenizer(batches, tmp_path):
    (tmp_path / "a.txt").write_text("Hello world")
    source = batches(tmp_path / "a.txt", tokenizer="openai-community/gpt2", vocab=50257, batching="padded")
    assert source[0].tensors["input_ids"][0, :4].tolist() == [15496, 995, 50256, 0]
