"""Knows this process's secrets, and masks them where text leaves it: on stderr, and in a recording.

A secret is known by the name of its variable or setting, or by its place in a URL. Prose is never searched for what
looks like one, so a user's text stays as it is.
"""

import functools
import os
import re
from collections.abc import Iterator
from typing import Any, TextIO
from urllib.parse import quote, unquote

HIDDEN = "[hidden]"

_PASSWORD = re.compile(r"password|passwd|passphrase|(?:^|_)(?:pass|pwd)$")
_SECRET = re.compile(
    r"(?:^|_)secrets?(?:_|$)|(?:secret|api_?keys?|_key_id|signature|webhook(?:_url)?)$|api_?key_"
    r"|(?:^|_)(?:auth|authorization|cookie|credentials?|pat|sig)$"
)
# A name that ends in "key" or "token" is a secret's, unless it means a data column or an entry of the vocabulary.
_KEY = re.compile(r"(?:(?:^|_)key|token)$")
_HARMLESS = re.compile(
    r"(?:^|_)(?:answer|chosen|completion|group|image|input|label|messages|metadata|output|prompt|rejected|response"
    r"|reward|score|sort|text|tools?|cache|public)_key$"
    r"|(?:^|_)(?:bos|cls|end|eos|image|mask|pad|per|sep|start|stop|unk|video|max|implicit)_token$"
    r"|_(?:file|path|dir|name)$|^(?:old)?pwd$"
)
_URL = re.compile(r"""\b(?P<scheme>[a-z][\w+.-]{0,30}://)(?:(?P<user>[^/\s]+)@)?(?P<rest>[^\s"'<>]*)""")
_PARAMETER = re.compile(r"""(?<=[?&;])(?P<name>[\w.-]{1,64})=(?P<value>[^\s&;#"'<>]+)""")
_VALUE = r"""(?P<value>[^\s&"'-][^\s&"']*)"""
_IN_A_COMMAND = [
    re.compile(rf"""(?<![\w-])(?P<name>[\w-]{{1,64}})(?:=|["']?: *)["']?(?i:bearer |basic |token )?(?={_VALUE})"""),
    re.compile(rf"""(?<![\w-])(?P<name>--[\w-]{{1,64}}) +["']?(?={_VALUE})"""),
]
# The user names the entries of these settings, so a name such as "auth" says nothing.
_NAMED_BY_THE_USER = ("eval_prompt_data", "loss_key_map", "rm_weights")

_learned: dict[str, bool] = {}
"""Each secret from a setting, and whether it is a password."""


@functools.lru_cache(maxsize=4096)
def _plain_name(name: str) -> str:
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return re.sub(r"_?\d+$", "", "_".join(words))


@functools.lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Whether a setting, header, variable or URL parameter of this name holds a secret."""
    name = _plain_name(name)
    return any(pattern.search(name) for pattern in (_PASSWORD, _SECRET, _KEY)) and not _HARMLESS.search(name)


def _named(name: str, value: str) -> tuple[str, bool]:
    return value.strip(), bool(_PASSWORD.search(_plain_name(name)))


def _in_urls(text: str) -> Iterator[tuple[str, bool]]:
    for url in _URL.finditer(text) if "://" in text else ():
        user, _, password = (url["user"] or "").partition(":")
        yield (password, True) if password else (user * (len(user) >= 16), False)  # A token may stand for the user.
        for each in _PARAMETER.finditer(url["rest"]):
            yield each["value"] * (is_secret(each["name"]) or len(each["value"]) >= 16), True


def _in_command(text: str) -> Iterator[tuple[str, bool]]:
    pairs = (pair for pattern in _IN_A_COMMAND for pair in pattern.finditer(text))
    return (_named(pair["name"], pair["value"]) for pair in pairs if is_secret(pair["name"]))


def remember(name: str, value: str) -> None:
    _learned.update([_named(name, value)])


@functools.lru_cache(maxsize=4)
def _pattern(variables: tuple[tuple[str, str], ...], learned: tuple[tuple[str, bool], ...], short: bool) -> Any:
    """A short secret is masked only as a word of its own, and a plain word only if it is a password."""
    found = [*learned, *(secret for _, value in variables for secret in _in_urls(value))]
    found += [_named(name, value) for name, value in variables if is_secret(name) and not os.path.isfile(value)]  # noqa: PTH113
    patterns = {}
    for secret, is_password in found:
        distinct = len(secret) >= (16 if secret.isalpha() else 8)
        if distinct or (short and len(secret) >= 4 and (is_password or not re.fullmatch(r"[a-z]+|[A-Z]+|\d+", secret))):
            for form in (secret, repr(secret)[1:-1], quote(secret, safe="", errors="replace"), unquote(secret)):
                patterns[form] = re.escape(form) if distinct else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
    return re.compile("|".join(patterns[form] for form in sorted(patterns, key=len, reverse=True)) or "(?!)")


def _known(short: bool) -> re.Pattern[str]:
    return _pattern(tuple(os.environ.items()), tuple(_learned.items()), short)


def _without_credentials(text: str) -> str:
    text = _URL.sub(r"\g<scheme>\g<rest>", text) if "://" in text else text
    return _PARAMETER.sub(lambda pair: f"{pair['name']}={HIDDEN}" if is_secret(pair["name"]) else pair[0], text)


def masked(message: str) -> str:
    """For an error or a line of a log. A URL there loses its user, its password and its query."""
    message = _without_credentials(message)
    if "://" in message:
        message = _URL.sub(lambda url: re.sub(r"\?.+?(?=[.,:;)]*$)", f"?{HIDDEN}", url[0], count=1), message)
    return _known(short=True).sub(HIDDEN, message)


def masked_output(line: str) -> str:
    """For text that may quote a key that is not known yet, such as a tracker's output, so names count there too."""
    return masked(_without_secrets("command", line))


def masked_data(value: Any, *, messages: bool = False) -> Any:
    """A copy of plain data. Unless its texts are `messages`, only what cannot be mistaken for a word is masked."""
    known = _known(short=False)

    def copy(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: copy(inner) for name, inner in item.items()}
        if isinstance(item, str):
            return masked(item) if messages else known.sub(HIDDEN, item)
        return list(map(copy, item)) if isinstance(item, list) else item

    return copy(value)


def masked_settings(settings: dict[str, Any], *, messages: bool = False) -> dict[str, Any]:
    """A copy without the values that their names or places mark as secret, which are masked from then on."""
    return masked_data(_without_secrets("", settings), messages=messages)


def _without_secrets(name: str, value: Any, is_command: bool = False) -> Any:
    is_command = is_command or _plain_name(name).rpartition("_")[2] in ("command", "cmd", "argv")
    if isinstance(value, dict):
        named = name not in _NAMED_BY_THE_USER
        # Among a template's variables or an algorithm's arguments, a bare "key" is only a word.
        own = (lambda key: key * (key not in ("key", "token"))) if name else str
        return {key: _without_secrets(own(str(key)) * named, item) for key, item in value.items()}
    if isinstance(value, list) and value and is_secret(name) and all(isinstance(word, str) for word in value):
        _learned.update(_named(name, word) for word in value)
        return HIDDEN
    if isinstance(value, list):
        flags = [word if isinstance(word, str) and re.fullmatch(r"--[\w-]+", word) else "" for word in value]
        return [_without_secrets(flag, item, is_command) for flag, item in zip(["", *flags], value, strict=False)]
    if not isinstance(value, str) or value in ("", HIDDEN):
        return value
    if is_secret(name):
        remember(name, value)
        return HIDDEN
    if not (is_command or _URL.fullmatch(value)):
        return value
    _learned.update(secret for secret in _in_urls(value) if secret[0] != HIDDEN)
    value = _without_credentials(value)
    for secret, is_password in list(_in_command(value)) if is_command else ():
        if secret != HIDDEN:
            _learned[secret] = is_password
            value = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", HIDDEN, value)
    return value


def without_hidden(settings: dict[str, Any]) -> dict[str, Any]:
    """Leaves hidden settings out, so that the marker is never taken for a key when the rest is used again."""
    return {
        name: without_hidden(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if value != HIDDEN
    }


class MaskedStream:
    """Stands in for stderr or stdout, so that what users' code and libraries print is masked too."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(masked(text) if isinstance(text, str) else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
