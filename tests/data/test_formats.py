"""One corpus gives the same batches in each form that people keep it in."""

import bz2
import csv
import gzip
import io
import json
import lzma
from itertools import pairwise

import numpy as np
import psutil
import pyarrow
import pytest
from pyarrow import feather, ipc, parquet

from attnbench.config.data import DataSettings
from attnbench.data import csv_records, json_records, records
from attnbench.data.corpus import text_corpus
from attnbench.data.sources import token_batches
from attnbench.errors import InputError

TEXTS = [f'Größe {n}, "quoted"; a\ttab\nand a line' + " more" * (n % 9) for n in range(3000)]
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS).encode()
TOKENS = np.random.default_rng(0).integers(500, size=4000)


def as_csv(delimiter=",", above="", columns=("id", "text"), encoding="utf-8", blank=False):
    text = io.StringIO(above)
    text.seek(len(above))
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(columns)
    for record in RECORDS:
        writer.writerows([[record[name.lower()] for name in columns], *([[], [""] * len(columns)] if blank else [])])
    return text.getvalue().replace("\n", "\r\n").encode(encoding)


def as_table(write, records=RECORDS):
    write(pyarrow.Table.from_pylist(records), sink := io.BytesIO())
    return sink.getvalue()


def write_stream(table, sink):
    with ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, 700)


def as_npy(array):
    np.save(sink := io.BytesIO(), array)
    return sink.getvalue()


def llm_c(magic, version, dtype, count=len(TOKENS)):  # noqa: B008
    return np.array([magic, version, count, *[0] * 253], "<i4").tobytes() + TOKENS.astype(dtype).tobytes()


TEXT_FORMS = {
    "lines.json": lambda: LINES,
    "UP.NDJSON": lambda: b"\xef\xbb\xbf\r\n" + LINES.replace(b"\n", b"\r\n \r\n"),
    "wide.jsonl": lambda: LINES.decode().encode("utf-32"),
    "array.json": lambda: json.dumps(RECORDS).encode(),
    "indented.json": lambda: json.dumps(RECORDS, indent=2).encode("utf-16"),
    "strings.json": lambda: json.dumps(TEXTS).encode(),
    "a.jsonl.gz": lambda: gzip.compress(LINES),
    "a.JSON.BZ2": lambda: bz2.compress(LINES),
    "a.jsonl.xz": lambda: lzma.compress(LINES, preset=0),
    "a.jsonl.zst": lambda: pyarrow.compress(LINES, "zstd", asbytes=True),
    "a.csv": as_csv,
    "excel.CSV": lambda: as_csv(";", "Our text, 2026;\n\n", ("ID", "Text"), "utf-8-sig", blank=True),
    "one column.csv": lambda: as_csv(";", columns=["text"], blank=True),
    "a.tsv.gz": lambda: gzip.compress(as_csv("\t", "A title\n")),
    "a.parquet": lambda: as_table(parquet.write_table, [*RECORDS, {"id": 0, "text": None}]),
    "a.parquet.gz": lambda: gzip.compress(as_table(parquet.write_table)),
    "a.feather": lambda: as_table(feather.write_feather),
    "a.arrow": lambda: as_table(write_stream),
    "saved": lambda: {
        "state.json": b"{}",
        **{f"{n}.arrow": as_table(write_stream, RECORDS[n : n + 1500]) for n in (0, 1500)},
    },
}
TOKEN_FORMS = {
    "UP.BIN": lambda: TOKENS.astype("<u2").tobytes(),
    "a.bin.gz": lambda: gzip.compress(TOKENS.astype("<u2").tobytes()),
    "a.npy": lambda: as_npy(TOKENS),
    "rows.npy": lambda: as_npy(TOKENS.astype(">i4").reshape(40, 100)),
    "gpt2.bin": lambda: llm_c(20240520, 1, "<u2"),
    "llama.bin": lambda: llm_c(20240801, 7, "<u4"),
    "shards": lambda: {"meta.pkl": b"\x80", **{f"{n:04}.npy": as_npy(TOKENS[n : n + 20]) for n in range(0, 4000, 20)}},
}


@pytest.fixture
def source(tmp_path):
    def make(name, content, split=None, **data):
        for inner, each in content.items() if isinstance(content, dict) else [("", content)]:
            (tmp_path / name / inner).parent.mkdir(exist_ok=True)
            (tmp_path / name / inner).write_bytes(each)
        settings = DataSettings(name="text", seq_len=64, batching="packed", path=str(tmp_path / name), **data)
        return token_batches(settings, 512, "next", 0, tmp_path / ".cache", split)

    return make


def contents(source):
    return len(source.corpus.tokens), [source[index].tensors["input_ids"].tolist() for index in range(3)]


@pytest.mark.parametrize("name", TEXT_FORMS)
def test_each_form_of_text(name, source):
    found = source(name, TEXT_FORMS[name]())
    assert bytes(found.corpus.tokens).decode() == "".join(TEXTS)
    assert contents(found) == contents(source("clean.jsonl", LINES))


@pytest.mark.parametrize("split", [None, "train", "validation"])
@pytest.mark.parametrize("name", TOKEN_FORMS)
def test_each_form_of_tokens(name, split, source):
    clean = source("clean.bin", TOKENS.astype("<u2").tobytes(), split)
    assert contents(source(name, TOKEN_FORMS[name](), split)) == contents(clean)


@pytest.mark.parametrize("bits", [32, 64])
def test_wider_tokens_are_refused_until_their_width_is_given(bits, source):
    content = TOKENS.astype(f"<u{bits // 8}").tobytes()
    with pytest.raises(InputError, match=rf"data\.token_bits: .* {bits} bits"):
        source("wide.bin", content)
    assert source("wide.bin", content, token_bits=bits).corpus.tokens[0:4000].tolist() == TOKENS.tolist()


@pytest.mark.parametrize(
    "record",
    [
        {
            "messages": [
                {"role": "user", "content": "Hi"},
                {"role": "bot", "content": [{"type": "text", "text": "Yes"}]},
            ]
        },
        {"conversations": [{"from": "user", "value": "Hi"}, {"from": "bot", "value": "Yes"}]},
    ],
)
def test_a_conversation_is_a_document(record, source):
    corpus = source("chat.jsonl", f"{json.dumps(record)}\n".encode() * 2).corpus
    assert (bytes(corpus.tokens), corpus.bounds.tolist()) == (b"user: Hi\nbot: Yes\n" * 2, [0, 18, 36])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": 5}', 'line 3: "text" is 5'),
        ("a.json", b'[{"text": "a"},\n', "line 2: not valid JSON"),
        ("a.jsonl", b'{"text": "a\n{"text": "b"}\n', "line 1: not valid JSON"),
        ("a.txt", LINES, r"data\.format: .* looks like JSON"),
        ("a.dat", as_csv(";", "A title\n"), r"data\.format: .* looks like CSV"),
        ("a.dat", TOKENS.astype("<u2").tobytes(), r"data\.format"),
        ("a.csv", b"id,body\n1,a", r"no column .* id,body\. `data\.text_field`"),
        ("a.csv", b"id,text\n1,a, b", "line 2: 3 fields, and the header has 2"),
        ("a.tsv", b'id\ttext\n1\t"a" b', "raw_tsv"),
        ("a.parquet", as_table(parquet.write_table, [{"body": "a"}]), "row 1: no text .* It has: body"),
        ("a.parquet", b"PAR1", "cannot read .*a.parquet"),
        ("a.jsonl.gz", gzip.compress(LINES)[:-99], "cannot read .*a.jsonl.gz"),
        ("a.npy", as_npy(TOKENS / 2), "holds float64"),
        ("a.npy", TOKENS.astype("<u2").tobytes(), r"no NumPy header.* data\.format=tokens"),
        ("a.npy", as_npy(-TOKENS), "no token is negative"),
        ("a.bin", llm_c(20240520, 1, "<u2", 5000), "is cut off"),
        ("mixed", {"a.bin": b"ab", "b.parquet": b""}, r"data\.format: .* both tokens and tables"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_or_ambiguous_file_names_its_cause(name, content, message, source):
    with pytest.raises(InputError, match=message):
        source(name, content)[0]


@pytest.mark.parametrize(("dtype", "said"), [("<u2", {"format": "tokens"}), ("<u4", {"token_bits": 32})])
def test_an_npy_file_without_a_header_is_read_once_its_form_is_given(dtype, said, source):
    tokens = source("a.npy", TOKENS.astype(dtype).tobytes(), **said).corpus.tokens
    assert tokens[0 : len(tokens)].tolist() == TOKENS.tolist()


def test_the_format_settles_it(source):
    assert bytes(source("a.txt", LINES, format="text").corpus.tokens) == LINES
    assert bytes(source("a.txt", LINES, format="json").corpus.tokens).decode() == "".join(TEXTS)
    assert bytes(source("a.tsv", b'id\ttext\n1\t"a" b', format="raw_tsv").corpus.tokens) == b'"a" b'


@pytest.mark.parametrize("name", ["long.jsonl", "long.csv"])
def test_a_record_past_the_limit_is_refused_before_it_is_read(name, source, monkeypatch):
    for module in (csv_records, json_records, records):
        monkeypatch.setattr(module, "MAX_RECORD", 1 << 16)
    content = (b"text\n" if name.endswith("csv") else b'{"text": "') + b"a" * (20 << 20)
    before = psutil.Process().io_counters().read_chars
    with pytest.raises(InputError, match="a record may have"):
        source(name, content)
    assert psutil.Process().io_counters().read_chars - before < 1 << 20


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", LINES * 20), ("a.txt", b"words " * 500_000), ("a.bin.gz", gzip.compress(b"a\0" * 1_500_000))],
    ids=["records", "prose", "tokens"],
)
def test_a_run_reads_the_start_and_says_so_and_a_training_reads_all(name, content, source):
    sample, whole = (source(name, content, split, read_limit="1MiB").corpus for split in (None, "train"))
    assert len(sample.tokens) < 1.1 * 2**20 < len(whole.tokens)
    assert (["data.read_limit" in note for note in sample.notes], whole.notes) == ([True], ())


@pytest.fixture
def read(tmp_path):
    """Write a file or a folder, and give its documents and its notes."""

    def read(name, content, **data):
        for inner, each in content.items() if isinstance(content, dict) else [("", content)]:
            (tmp_path / name / inner).parent.mkdir(exist_ok=True, parents=True)
            (tmp_path / name / inner).write_bytes(each if isinstance(each, bytes) else each.encode())
        corpus = text_corpus(DataSettings(name="text", path=str(tmp_path / name), **data), tmp_path / ".c", whole=True)
        return [bytes(corpus.tokens[start:stop]).decode() for start, stop in pairwise(corpus.bounds)], corpus.notes

    return read


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("spaced.csv", 'id, text\n1, "a, b"\n2, "said ""hi"""\n', ["a, b", 'said "hi"']),
        ("indented.csv", 'id,text\n1, a\n2," ""b"""\n', [" a", ' "b"']),
        ("inches.csv", 'id,text\n1,12" wide\n2,"a, b"\n', ['12" wide', "a, b"]),
        ("letter.csv", 'id,text\n1,"Dear all\nwell, hello"\n', ["Dear all\nwell, hello"]),
        ("price.csv", 'id,text\n1,"""a"""\n2,"Price\n1,000"\n', ['"a"', "Price\n1,000"]),
        ("code.tsv", 'id\ttext\n1\t"if a:\n\tb"\n', ["if a:\n\tb"]),
        ("joined.csv", 'id,text\n1,a\n\ufeff"ID","Text"\n2,b\ntext,id\nc,3\n', ["a", "b", "c"]),
        ("titled.csv", "Our texts, 2026\ntext,id\na,1\n" * 2, ["a", "a"]),
        ("commas.tsv", "id,text\n1,a\n", ["a"]),
        ("cases.csv", "Text,text\ntitle,body\n", ["body"]),
        ("null.jsonl", '{"text": "a"}\n{"text": null}\n{"text": "b"}\n', ["a", "b"]),
        ("joined.jsonl", '\ufeff{"text": "a"}\n' * 2, ["a", "a"]),
        ("pandas.json", '{"id": {"0": 1, "1": 2}, "text": {"0": "a", "1": "b"}}', ["a", "b"]),
        ("wrapped.json", '{"version": 1, "data": [{"text": "a"}, {"text": "b"}]}', ["a", "b"]),
    ],
)
def test_records_as_people_write_them(name, content, texts, read):
    assert read(name, content) == (texts, ())


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"parts": [{"text": "Yes"}, {"inline_data": {"data": "AAAA"}}]}, "Yes"),
        ({"text": "Yes"}, "Yes"),
        ({"content": {"parts": ["Yes"]}}, "Yes"),
        ({"content": "", "country": "Peru"}, ""),
        ({"content": "Yes", "reasoning_content": "Hm"}, "Hm\nYes"),
        ({"content": None, "tool_calls": [{"function": {"name": "get"}}]}, '[{"function": {"name": "get"}}]'),
        ({"content": [{"type": "tool_use", "name": "get"}]}, '{"type": "tool_use", "name": "get"}'),
        ({"content": [{"type": "tool_result", "content": "Sunny"}]}, "Sunny"),
    ],
)
def test_a_chat_keeps_all_its_text(message, text, read):
    record = {"text": None, "system": "Be brief", "messages": [{"role": "bot", **message}]}
    expected = [f"system: Be brief\nbot: {text}\n"], ()
    assert read("a.jsonl", json.dumps(record)) == expected
    assert read("a.parquet", as_table(parquet.write_table, [record])) == expected


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", 'id\ttext\n1\t"open\n2\tb\n3\t12"\n', "line 2: a quote joins 3 lines.*raw_tsv"),
        ("a.csv", 'id,text\n1,"""a"""\n2,"open\n3,12"\n', "line 3: a quote joins 2 lines"),
        ("a.csv", 'text,label\n"open,x\n\n12",y\n', 'line 2: a quote joins 3 lines.*write it as ""'),
        ("a.tsv", 'id\ttext\n1\t"Hi"\n2\tsaid "hi"\n', "line 3: some quotes enclose.*raw_tsv"),
        ("a.csv", 'text\n"Hi," she said\n', "line 2: a quote opens a cell.*raw_tsv"),
        ("a.csv", 'id,text\n1,"said \\"hi\\" to me"\n', "line 2: a quote is escaped.*doubled quotes"),
        ("a.csv", 'id,text\n1, "a"\n', "line 2: a space stands before"),
        ("a.csv", "text,id\na,1\n(1 row)\n", "line 3: 1 fields"),
        ("a.csv", "text,text\na,b\n", '2 columns are named "text"'),
        ("a.csv", "kind,body\ntext,a\n", 'no column "text" in: kind,body'),
        ("a.csv", "1,a\n2,text\n3,b\n", 'no column "text" in: 1,a'),
        ("a.csv", 'id,body\n1,"a\ntext\nb"\n', 'no column "text" in: id,body'),
        ("a.csv", "id,text\n1,a\nkey,text\n", "line 3 looks like another table's header"),
        ("a.jsonl", '{"text": "a", "text": "b"}', 'line 1: .* "text" twice'),
        ("a.jsonl", '[{"role": "user", "text": "a"}]\n' * 2, "line 2: more follows"),
        ("a.jsonl", '{"prompt": "a", "data": [{"text": "b"}]}\n' * 2, "It has: prompt, data"),
        ("a.jsonl", '{"messages": [{"role": "user", "body": "a"}]}', "message 1 has no text .* body"),
        *((name, POINTER, "git lfs pull") for name in ("a.txt", "a.jsonl.gz", "a.parquet", "a.bin")),
        ("a.txt", "/annex/objects/SHA256E-s1--4d7a\n", "git annex get"),
        ("folder", {"a.txt.dvc": "outs:"}, "dvc pull"),
        ("folder", {"a.csv": "text\na", "a.jsonl": '"a"'}, "the same data twice"),
    ],
)
def test_what_would_be_misread_is_refused(name, content, message, read):
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("kept", "left_out"),
    [
        (["train.jsonl"], ["LICENSE", "README.md", "dataset_infos.json", "load.py", "test.jsonl"]),
        (["train/0.txt"], ["LICENSE-MIT", "README.zh.md", "dev/0.txt"]),
        (["wiki.train.raw"], ["wiki.test.raw", "wiki.valid.raw"]),
        (["c4-train.0.json"], ["c4-validation.0-4d7a.json"]),
        (["all.jsonl", "more.txt"], ["test-00000-of-00001.jsonl"]),
        (["license-to-kill.txt", "night-train.txt", "turing-test.txt"], []),
        (["test.jsonl"], ["README.md"]),
        (["README.md"], []),
    ],
)
def test_a_folder_gives_its_training_data_and_names_the_rest(kept, left_out, read):
    content = {name: json.dumps(name) if ".json" in name else name for name in kept + left_out}
    note = f"Of set, only the training data is read, and not {', '.join(left_out)}."
    assert read("set", content) == (kept, (note,) if left_out else ())


def test_links_in_a_folder_are_followed_once_and_a_broken_one_is_refused(read, tmp_path):
    read("other", {"b.txt": "b"})
    (tmp_path / "set").mkdir()
    (tmp_path / "set/linked").symlink_to(tmp_path / "other")
    (tmp_path / "set/loop").symlink_to(tmp_path / "set")
    assert read("set", {"a.txt": "a"}) == (["a", "b"], ())
    (tmp_path / "set/c.txt").symlink_to("gone")
    with pytest.raises(InputError, match="links to gone"):
        read("set", {})
