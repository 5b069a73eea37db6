"""Chooses which files of a folder are the corpus: not its README or licence, and not its test split."""

import re
from pathlib import Path

from attnbench.config.data import TOKEN_FORMATS, DataSettings, Format, format_by_suffix
from attnbench.data.files import is_compressed, require_content, visible_files
from attnbench.errors import InputError

Files = dict[Path, Format | None]

_BINARY = (*TOKEN_FORMATS, "parquet", "arrow")
_ABOUT_THE_DATA = re.compile(
    r"""
    (readme|licen[cs]e|copying) ([-_.](?-i:[A-Z][\w.-]*|[a-z]{2}))? (\.(md|txt|rst|html|pdf))?
    | (notice|copyright|citation|authors|changelog|contributing|datasheet|data(set)?[-_]?card) (\.(md|txt|rst|cff|bib))?
    | (dataset_infos?|dataset_dict|dataset-metadata|datapackage|croissant|state) \.json
    | (md5|sha\d+|check)sums? (\.txt)? | .*\.(md5|sha\d+)
    | _success | thumbs\.db | desktop\.ini
    """,
    re.IGNORECASE | re.VERBOSE,
)
_TOOLING = (".py", ".sh", ".ipynb", ".yaml", ".yml", ".toml", ".log")
_TRAINING = {"train", "training"}
_HELD_OUT = {"test", "testing", "val", "valid", "validation", "dev", "eval", "evaluation", "holdout", "heldout"}


def corpus_files(settings: DataSettings) -> tuple[Files, list[Path]]:
    """Each file to read with its format, if that is known; and the files that are left out."""
    assert settings.path
    path = Path(settings.path)
    found = visible_files(path)
    # A folder of nothing but READMEs, or of nothing but a test split, was named for them.
    files = [file for file in found if not _is_about_the_data(file)] or found
    held_out = _held_out(files, path)
    files = [file for file in files if file not in held_out] or files
    chosen = _of_one_kind({file: format_by_suffix(file) for file in files}, settings)
    for file in chosen:
        require_content(file)
    _refuse_copies(chosen)
    return chosen, [file for file in found if file not in chosen]


def _is_about_the_data(file: Path) -> bool:
    is_a_pulled_pointer = file.suffix == ".dvc" and file.with_suffix("").exists()
    return is_a_pulled_pointer or bool(_ABOUT_THE_DATA.fullmatch(file.name))


def _held_out(files: list[Path], folder: Path) -> set[Path]:
    """A split's name must be a whole name, or have a training file beside it: turing-test.txt is only a text."""
    names = {file: [*map(_words, _bare(file).relative_to(folder).parts)] for file in files if file != folder}
    words = {file: tuple(word for name in parts for word in name) for file, parts in names.items()}
    training = {_without_split(each) for each in words.values() if _TRAINING.intersection(each)}
    return {
        file
        for file, each in words.items()
        if _HELD_OUT.intersection(each)
        and not _TRAINING.intersection(each)
        and (
            any(len(name) == 1 and name[0] in _HELD_OUT for name in names[file])
            or _without_split(each) in training
            or (training and format_by_suffix(file))
        )
    }


def _words(name: str) -> list[str]:
    """Without a shard's numbers, as in test-00000-of-00002."""
    return [word for word in re.findall(r"[a-z]+", name.lower()) if word not in ("of", "split", "set")]


def _without_split(words: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(word for word in words if word not in _TRAINING | _HELD_OUT)


def _bare(file: Path) -> Path:
    """Without the suffixes of its format and its compression. In wiki.test, the suffix is the split, and stays."""
    file = file.with_suffix("") if is_compressed(file) else file
    return file if file.suffix[1:].lower() in _TRAINING | _HELD_OUT else file.with_suffix("")


def _of_one_kind(files: Files, settings: DataSettings) -> Files:
    """Binary shards are read alone. Records are read with any prose beside them, but without scripts."""
    if settings.format != "text" and any(files.values()):
        files = {file: form for file, form in files.items() if file.suffix.lower() not in _TOOLING}
    if settings.format:
        chosen = [file for file, form in files.items() if form == settings.format and form in _BINARY]
        return dict.fromkeys(chosen or files, settings.format)
    shards: Files = {file: form for file, form in files.items() if form in _BINARY}
    if len({form in TOKEN_FORMATS for form in shards.values()}) > 1:
        raise InputError(f"{settings.path} holds both tokens and tables. Say which to read", key="data.format")
    return shards or files


def _refuse_copies(files: Files) -> None:
    """Data sets often come in two formats, or packed and unpacked, and each document would count twice."""
    seen: dict[Path, Path] = {}
    for file in files:
        unpacked = file.with_suffix("") if is_compressed(file) else file
        other = seen.setdefault(_bare(file) if format_by_suffix(file) else unpacked, file)
        if other != file:
            raise InputError(
                f"{other} and {file.name} look like the same data twice. "
                "Name one as data.path, or move one away. If they differ, rename one"
            )
