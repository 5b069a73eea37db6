"""Finds tokens, keys and passwords, and puts a placeholder in their place.

    redact("train.py --hf_token=abc --tokenizer gpt2")  # "train.py --hf_token=<HF_TOKEN> --tokenizer gpt2"

A secret is known by the name that it is given under, by its shape, or by its place in a URL or a header. Its value is
then also hidden wherever else it turns up, unless it is so plain that it could be an ordinary word or number.
"""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import takewhile
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, quote_plus, unquote


class _Found(NamedTuple):
    start: int
    end: int
    name: str


# Names are matched in lower case, with an underscore between their words.
_SERVICES = (
    "api|access|auth|authentication|secret|private|session|refresh|bearer|oauth|security|service|account|license|"
    "subscription|client|app|bot|sas|hf|hub|hugging_?face|wandb|comet|neptune|mlflow|clearml|swanlab|openai|anthropic|"
    "github|gh|gitlab|kaggle|slack|aws|s3|azure|databricks|modelscope"
)
_SURE_NAME = re.compile(
    rf"(?:^|_)(?:{_SERVICES})_?(?:token|key)$|access_key_id$|^token$"
    r"|(?:password|passwd|passphrase|secret)$|(?:^|_)(?:db|user|smtp|ftp|mysql|redis|proxy)_(?:pass|pwd|pw)$"
)
_MODELS_TOKEN = re.compile(
    r"(?:^|_)(?:pad|padding|eos|bos|eot|eod|unk|sep|cls|mask|special|start|end|stop|image|video|audio|class|"
    r"placeholder|initializer|instance|modifier|prefix|suffix|prompt|next|first|last|per|max|min|num|n)_token$"
)
_LIKELY_NAME = re.compile(r"(?:^|_)(?:token|pass|pwd|pw|pat|auth|authorization|credentials?|cookie|api_keys)$|^key$")
_SWITCHES = ("use_", "no_", "ask_")  # --use_auth_token may have no value, and be followed by an ordinary argument
_HINTS = ("token", "key", "secret", "pass", "pw", "pat", "auth", "credential", "cookie", "sig")


@lru_cache(maxsize=4096)
def _kind_of(name: str) -> Literal["sure", "likely", "possible"] | None:
    """Say how strongly a name speaks for a secret. The weaker it is, the more the value has to look like one."""
    words = _words_of(name)
    if _MODELS_TOKEN.search(words):
        return None
    if _SURE_NAME.search(words):
        return "likely" if words.startswith(_SWITCHES) else "sure"
    if _LIKELY_NAME.search(words) or name.endswith("_KEY"):
        return "likely"
    # A key is most often that of a dict, as in --text_key. WANDB_API_KEY_OLD has its telling words in the middle.
    inner = re.search(r"(?:^|_)(?:key|token|secret|password|sig|signature)(?:_|$)", words)
    return "possible" if inner and not re.search(r"_(?:file|path|dir|name|id|url|env|var)$", words) else None


def _words_of(name: str) -> str:
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return "_".join(words).rstrip("0123456789_")  # HF_TOKEN_2 is a token too


_NO_VALUE = re.compile(
    r"(?i:true|false|none|null|yes|no|on|off|auto|empty|\*+|)"
    r"|\$[A-Z_][A-Z0-9_]*|\$[a-z_]+|\$[({].*|`.*"  # a shell or Hydra fills these in
    r"|.*\{[\w.-]+\}.*"  # and `vars` these
    r"|(?:~|\.\.?)/.*|[\w./-]+\.(?:json|txt|pem|ya?ml|env)"  # the file that holds the secret
    r"|/(?!(?=[^/]*[A-Z+][^/]*[A-Z+])[A-Za-z0-9+/]{39,}=*$).*",  # but a key in Base64 can begin with a slash too
    re.DOTALL,
)


def is_secret(name: str, value: str) -> bool:
    """Say whether this value of a flag, a variable or a key is a secret as a whole."""
    kind = _kind_of(name)
    if not kind or _NO_VALUE.fullmatch(value) or placeholders_in(value):
        return False
    if kind == "sure":
        is_a_count = name.lstrip("-") == "token" and _is_figure(value) and not re.fullmatch(r"\d{7,}", value)
        return not is_a_count and not (name.lower().endswith("token") and re.fullmatch(r"<.*>|\[.*\]", value))
    if name in ("PWD", "OLDPWD") or re.search(r"[\s<(\[{]|://", value):
        return False
    value = value.rstrip(".:!?")  # in a sentence, as in "pass=forward: Use sdpa."
    is_slug = re.fullmatch(r"[a-z]+\d*(?:[-_./][a-z0-9]{1,12})+", value) and not name.endswith(("TOKEN", "PASS"))
    return _looks_random(value) or (kind == "likely" and _is_distinctive(value) and not is_slug)


def _is_figure(value: str) -> bool:
    return bool(re.fullmatch(r"(?:[\d.,e+-]{0,11}|\d+\.\d+(?:e[+-]\d+)?)(?:[kKMGT%]i?B?|[mnuµ]?s)?", value))


def _is_distinctive(value: str) -> bool:
    """Say whether the value is unlikely to turn up by chance, as `1`, `0.0001` and `test` would."""
    return len(value) >= 6 and not _is_figure(value) and not re.fullmatch(r"[A-Za-z][a-z]{,11}|[A-Z]{,12}", value)


def _looks_random(value: str) -> bool:
    if re.fullmatch(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", value):
        return True
    runs = re.findall(r"[A-Za-z0-9+]{16,}", value)
    return any(len(re.findall(r"[A-Za-z]\d|[a-z][A-Z]{2}", run)) >= 2 for run in runs)


def placeholder(name: str) -> str:
    """Make what stands for a secret of this name. It is always one that `placeholders_in` tells from `<EOS_TOKEN>`."""
    words = _words_of(re.sub(r"^(?:(?:sweep|env|vars|model|data|args)\.)+", "", name))
    words = re.sub(rf"^(?:{'|'.join(_SWITCHES)})+", "", words)
    if words == "token":
        words = "access_token"
    elif _kind_of(words) != "sure":
        words = f"{words}_secret".lstrip("_")
    return f"<{words.upper()}>"


def placeholders_in(text: str) -> list[str]:
    """List the placeholders that are still to be filled in."""
    names = re.findall(r"<([A-Z0-9_]+)>", text)
    return [f"<{name}>" for name in dict.fromkeys(names) if name != "TOKEN" and _kind_of(name) == "sure"]


_QUOTE = r"""(?:'"'"'|\\{0,4}["'])"""  # also as a shell or JSON writes one inside another
_NAME = re.compile(
    rf"""(?<![\w.-])(?P<name>[\w.-]{{2,80}}+)
    (?: {_QUOTE}?\]?[ \t]*(?:=(?!=)|(?P<colon>:))[ \t]*(?={_QUOTE}) | = (?!=) | {_QUOTE}?[ \t]*(?P<loose>[:=])[ \t]+
      | (?P<apart>{_QUOTE}?,[ \t]*(?={_QUOTE}) | (?:[ \t]|\\\n)+) | (?P<tight>:) )""",
    re.VERBOSE,
)
_VALUE = re.compile(
    rf"""(?P<quote>{_QUOTE})(?P<quoted>(?:[^\\\n]|\\.){{0,4096}}?)(?P=quote)
    | {_QUOTE}?(?P<bare>(?:\{{[\w.-]+\}}|[^\s"'`\\,;&|)\]}}\x1b])+)""",
    re.VERBOSE,
)
_LONG_VALUE = 128
_CODE = re.compile(r"[a-z_][a-z_.]*[(\[](?:[a-z_.]*)|(?:[a-z_]+\.)*[a-z_]*(?:token|key|password|secret)")
_IN_URL = r"[^\s\"'`\\&#<>,;|)\]\x1b]"
# Each has the name for its placeholder, words of which the text must hold one, and the secret as its one group.
_SHAPES = [
    (name, hints.split(), re.compile(pattern))
    for name, hints, pattern in (
        ("password", "://", r"://[^\s/:@\"']*:(?!\d+[/,?])((?:(?!://)[^\s\"'<>@])+(?:@[^\s/\"'<>@,]+)*)@[\w\[{$]"),
        ("token", "://", r"://((?=[\w-]*[A-Za-z0-9]{20})(?=[\w-]*[\dA-Z])[\w-]+)(?::[\w-]*)?@"),
        ("signature", "sig", rf"(?i)[?&;](?:x-(?:amz|goog)-)?(?:sig|signature)=({_IN_URL}+)"),
        ("credential", "credential", rf"(?i)[?&;]x-(?:amz|goog)-credential=({_IN_URL}+)"),
        ("api_key", "key=", rf"[?&]key=((?=[\w-]*\d)(?=[\w-]*[A-Z])[\w-]{{8,}})(?!{_IN_URL})"),
        ("token", "authorization", r"(?i)authorization\W{1,8}(?:bearer|basic|token) +([\w.~+/=-]+)"),
        ("token", "bearer", r"\b[Bb]earer +((?=[a-z]*[\dA-Z_.-]\w)[\w.~+/=-]{8,})"),
        ("password", "curl", r"\bcurl [^\n|;]{0,200}?(?:-u|--user)[ =]?[\"']?[\w.@-]+:([^\s\"']+)"),
        ("wandb_api_key", "wandb", r"wandb login(?: +--[\w-]+(?:=\S+)?)* +((?=[a-z]*[\dA-Z_-])\w[\w-]{7,})"),
        ("wandb_api_key", "wandb_v1_", r"(wandb_v1_\w{20,})"),
        ("hf_token", "hf_ api_org_", r"((?:hf|api_org)_(?=[a-z0-9]*[A-Z]|\w{34}\b)[A-Za-z0-9]{24,})"),
        ("api_key", "sk-", r"(?<![a-ln-z])(sk-(?:(?:proj|ant|or|svcacct)-[\w-]{20,}|[A-Za-z0-9]{20,}))"),
        ("api_key", "aiza gsk_ nvapi-", r"(AIza[\w-]{35}|gsk_[A-Za-z0-9]{40,}|nvapi-[\w-]{40,})"),
        ("github_token", "ghp_ gho_ ghu_ ghs_ ghr_ _pat_", r"(gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,})"),
        ("token", "glpat- xox ya29. dapi", r"((?:glpat-|xox[abprs]-|ya29\.)[\w.-]{20,}|dapi[0-9a-f]{32})"),
        ("aws_access_key_id", "akia asia", r"((?:AKIA|ASIA)[A-Z0-9]{16})\b"),
        ("token", "eyj", r"(?<![\w-])(eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,})"),
        ("webhook", "hooks", r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]{20,})"),
        ("private_key", "private key", r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:\s|\\n)*((?:[\w+/=]+(?:\s|\\n)*)+)"),
    )
]


def _recognised(text: str, names: Collection[str] = ()) -> Iterator[_Found]:
    """Find the secrets that the text itself gives away. `names` are further names under which one is given."""
    lower = text.lower()
    for name, hints, pattern in _SHAPES:
        if any(hint in lower for hint in hints):
            for shape in pattern.finditer(text):
                if not _NO_VALUE.fullmatch(shape[1]) and not placeholders_in(shape[1]):
                    yield _Found(*shape.span(1), name)
    if not names and not any(hint in lower for hint in _HINTS):
        return
    read = 0
    for given in _NAME.finditer(text):
        name = given["name"]
        if given.end() < read or not (name in names or _kind_of(name)):
            continue
        if not (match := _VALUE.match(text, given.end())):
            continue
        if match["bare"] and len(match[0]) > _LONG_VALUE:
            read = match.end()  # or each name inside it would have the rest read again
        group = "bare" if match["quoted"] is None else "quoted"
        value = match[group]
        if given["apart"] and (not name.startswith("-") or value.startswith(("-", ">", "<", "2>"))):
            continue
        # A sentence such as "Invalid token: expected a string" and code such as `token=args.token` hold no value.
        if group == "bare" and (
            _CODE.fullmatch(value) or ((given["loose"] or given["tight"]) and not _is_distinctive(value))
        ):
            continue
        if not value.startswith("//") and is_secret("secret" if name in names else name, value):
            yield _Found(*match.span(group), name)


@lru_cache(maxsize=4096)  # the cells of a sweep repeat the same few words
def _in_word(word: str, before: str, names: tuple[str, ...]) -> tuple[_Found, ...]:
    """Find the secrets in one word of a command, where a value reaches to the word's end whatever it holds."""
    found = list(_recognised(word, names))
    if re.fullmatch(r"--?[\w.-]+", before) and not word.startswith("-") and is_secret(before, word):
        # After a flag that takes no value may come the script, or one of Hydra's overrides.
        if not re.fullmatch(r".*\.(?:py|sh)|\+*[a-z_.]+=[^=]+", word):
            found.append(_Found(0, len(word), before))
    elif match := re.fullmatch(r"\+*([\w.-]+)=(.+)", word, re.DOTALL):
        is_command = " " in word and (re.fullmatch(r"-\w*c", before) or re.search(r" -|\.py\b", word))
        is_list = re.search(r"[,;&][\w.-]+=[^=]", match[2])
        if not is_command and not is_list and is_secret("secret" if match[1] in names else match[1], match[2]):
            found.append(_Found(*match.span(2), match[1]))
    return tuple(found)


def secrets_in(words: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """List the secret values in a command's words and in an environment."""
    found = [word[start:end] for word, before in _with_previous(words) for start, end, _ in _in_word(word, before, ())]
    for name, value in variables.items():
        found += [value] if is_secret(name, value) else []
        found += [value[start:end] for start, end, _ in _recognised(value)]
    return list(dict.fromkeys(found))


def _with_previous(words: Sequence[Any]) -> Iterator[tuple[Any, str]]:
    return zip(words, ("", *(word if isinstance(word, str) else "" for word in words)), strict=False)


@lru_cache(maxsize=64)
def spellings(secrets: tuple[str, ...]) -> tuple[str, ...]:
    """List what to search a text for: each distinctive secret, line by line, also as URLs and quoting change it."""
    found: set[str] = set()
    for line in (line.strip() for secret in secrets for line in secret.splitlines()):
        if _is_distinctive(line) and not line.startswith("-----"):
            raw = line.encode(errors="replace")
            found |= {line, unquote(line), quote(raw), quote(raw, safe=""), quote_plus(raw)}
            found |= {json.dumps(line)[1:-1], repr(line)[1:-1], line.replace("'", "'\"'\"'")}
    return tuple(sorted(filter(_is_distinctive, found)))


_ENOUGH = 16  # characters from a secret's start, by which it is known in a message that was cut short


def _repeated(text: str, known: Iterable[str]) -> Iterator[_Found]:
    for spelling in known:
        start = text.find(spelling[:_ENOUGH])
        while start >= 0:
            pairs = zip(spelling, text[start : start + len(spelling)], strict=False)
            end = start + sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            yield _Found(start, end, "")
            start = text.find(spelling[:_ENOUGH], end)


def _replaced(text: str, found: Iterable[_Found]) -> str:
    """Put one placeholder in the place of each run of overlapping finds, with the most telling of their names."""
    merged: list[_Found] = []
    for each in sorted(found):
        if merged and each.start < merged[-1].end:
            last = merged[-1]
            merged[-1] = _Found(last.start, max(last.end, each.end), max(last.name, each.name, key=_telling))
        else:
            merged.append(each)
    pieces, done = [], 0
    for start, end, name in merged:
        pieces += [text[done:start], placeholder(name)]
        done = end
    return "".join([*pieces, text[done:]])


def _telling(name: str) -> tuple[bool, int]:
    return name.startswith("-") or "." in name or name.isupper(), len(name)


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Replace the secrets that can be recognised in the text, and these known ones, by placeholders."""
    return _replaced(text, [*_recognised(text), *_repeated(text, spellings(tuple(secrets)))])


def secrets_in_tree(tree: Any, path: tuple[str, ...] = ()) -> list[str]:
    """List the secret values in what JSON can hold. A key names its value, and a list is read as a command's words."""
    if isinstance(tree, dict):
        return [secret for key, value in tree.items() for secret in secrets_in_tree(value, (*path, str(key)))]
    if isinstance(tree, list | tuple):
        words = [item if isinstance(item, str) else "" for item in tree]
        return [*secrets_in(words, {}), *(secret for item in tree for secret in secrets_in_tree(item, path))]
    if type(tree) not in (str, int):
        return []
    word = str(tree)
    if _secret_key(path[-2:], word, ()):
        return [word]
    return [word[start:end] for start, end, _ in _in_word(word, "", ())]


@lru_cache(maxsize=4096)
def _secret_key(path: tuple[str, ...], value: str, names: tuple[str, ...]) -> str | None:
    """Find the key that makes the value a secret. It can take two to tell, as in `wandb: {key: ...}`."""
    keys = (".".join(path[-1:]).removeprefix("vars."), ".".join(path[-2:]))
    if any(name in (path[-1], keys[1]) for name in names if path) and is_secret("secret", value):
        return keys[0]
    return next((key for key in keys[: 1 + (keys[0] == "key")] if is_secret(key, value)), None)


def redact_tree(tree: Any, secrets: Iterable[str] = (), names: Collection[str] = ()) -> Any:
    """Copy what JSON can hold, with placeholders for its secrets. `names` are keys that hold one, such as `vars.x`."""
    known, keys = spellings(tuple(secrets)), tuple(names)

    @cache
    def redacted(word: str, before: str = "") -> str:
        return _replaced(word, [*_in_word(word, before, keys), *_repeated(word, known)])

    def copied(branch: Any, path: tuple[str, ...], before: str = "") -> Any:
        if branch is None or type(branch) in (float, bool):
            return branch
        if isinstance(branch, dict):
            return {redacted(str(key)): copied(value, (*path[-1:], str(key))) for key, value in branch.items()}
        if isinstance(branch, list | tuple):
            if all(type(item) is float for item in branch):  # most of a run's results
                return list(branch)
            return [copied(item, path, previous) for item, previous in _with_previous(branch)]
        if type(branch) in (str, int) and (key := _secret_key(path, str(branch), keys)):
            return placeholder(key)
        return redacted(branch, before) if isinstance(branch, str) else branch

    return copied(tree, ())


# A URL that is signed anew gets other values for these too.
_OF_A_SIGNATURE = re.compile(
    r"(?i)(?<=[?&])((?:x-(?:amz|goog)-[\w-]+|expires|policy|key-pair-id|awsaccesskeyid|s[etv]|sk[a-z]+)=)[^&\s\"']*"
)


def _with_gaps(text: str, gap: str) -> str:
    """Put `gap` for all in a redacted text that changes when its secrets are renewed."""
    if not (found := placeholders_in(text)):
        return text
    return re.sub("|".join(found), gap, _OF_A_SIGNATURE.sub(rf"\1{gap}", text))


def unnamed(text: str) -> str:
    """Make a redacted text the same whichever secrets it had, and however they were recognised."""
    return _with_gaps(text, placeholder(""))


def stands_for(redacted: str, text: str) -> bool:
    """Say whether filling in the placeholders can give this text."""
    return bool(re.fullmatch(".+".join(map(re.escape, _with_gaps(redacted, "\0").split("\0"))), text, re.DOTALL))


def ambient_secrets() -> tuple[str, ...]:
    """List the secrets in this process's environment."""
    return _in_environment(tuple(os.environ.items()))


@lru_cache(maxsize=1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
    return tuple(secrets_in((), dict(variables)))


_remembered: dict[str, None] = {}


def remember(secrets: Iterable[str]) -> None:
    """Note secrets that this process was given, for `redact_message`. Any message may come to quote one."""
    _remembered.update(dict.fromkeys(secrets))


def redact_message(text: str) -> str:
    """Redact a text that is about to be shown, with all the secrets that this process knows."""
    return redact(text, (*_remembered, *ambient_secrets()))
