"""Keeps keys, tokens and URL credentials out of what is recorded."""

import os
import re
from typing import Any

HIDDEN = "[hidden]"

_SECRET_WORDS = {
    *("apikey", "auth", "authorization", "cookie", "credential", "credentials"),
    *("passphrase", "passwd", "password", "secret", "secrets", "webhook"),
}
# A name that ends in "key" or "token" is a secret, unless it is known to mean a data column or a vocabulary entry.
_HARMLESS_BEFORE = {
    "key": {
        *("answer", "chosen", "completion", "group", "image", "input", "label", "messages", "metadata", "output"),
        *("prompt", "rejected", "response", "reward", "score", "sort", "text", "tool", "tools"),
    },
    "token": {"bos", "cls", "end", "eos", "image", "mask", "pad", "per", "sep", "start", "stop", "unk", "video"},
}
_URL_USER = re.compile(r"(?<=://)[^/\s]+@")
# Each gives a name, a separator and a value. In prose, a bare "key=" or "token:" is left alone.
_PAIRS = [
    re.compile(r"""(?<=[?&])([\w-]{1,64})(=)([^\s&"']+)"""),
    re.compile(r"""(?<![\w-])(?!key=|token=)([\w-]{1,64})(=|"\s*:\s*"|'\s*:\s*')(?=([^\s&"']+))"""),
    re.compile(r"""(?<![\w-])(--[\w-]{1,64})( +)(?=([^\s"'-][^\s"']*))"""),
    re.compile(r"""(?i)\b(authorization|x-[\w-]{1,64})(: *(?:bearer |basic |token )?)([^\s"']+)"""),
]
_URL_SIGNATURE = re.compile(r"(?i)([?&](?:sig|[\w-]*signature)=)[^\s&\"']+")
_KNOWN_SHAPES = re.compile(
    r"(?<=\bBearer )[\w.~+/=-]{8,}|\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|AKIA[A-Z0-9]{16})"
)


def is_secret(name: str) -> bool:
    """Whether a setting, header, variable or URL parameter of this name holds a secret."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if words[-2:] in (["api", "keys"], ["key", "id"]):
        return True
    if words[-1:] == ["url"]:
        return "webhook" in words
    if words and words[-1] in _HARMLESS_BEFORE:
        return len(words) == 1 or words[-2] not in _HARMLESS_BEFORE[words[-1]]
    return bool(words) and words[-1] in _SECRET_WORDS


class Redactor:
    """Hides secrets by name and by shape, and remembers each so as to hide it wherever it turns up later."""

    def __init__(self) -> None:
        self._known: frozenset[str] = frozenset()
        for name, value in os.environ.items():
            if is_secret(name) and not value.startswith("/"):
                self._hide(value)

    def value(self, value: Any) -> Any:
        """A copy of plain data without its secrets."""
        if isinstance(value, dict):
            return {name: self._named(name, item) for name, item in value.items()}
        if isinstance(value, list):
            flags = [word if isinstance(word, str) and re.fullmatch(r"--[\w-]+", word) else "" for word in value]
            return [self._named(flag, item) for flag, item in zip(["", *flags], value, strict=False)]
        return self.text(value) if isinstance(value, str) else value

    def text(self, text: str) -> str:
        for user in _URL_USER.findall(text):
            self._hide(user[:-1].partition(":")[2])
        text = _URL_SIGNATURE.sub(rf"\1{HIDDEN}", text)
        text = _KNOWN_SHAPES.sub(HIDDEN, _URL_USER.sub("", text))
        for pattern in _PAIRS:
            for name, separator, secret in pattern.findall(text):
                if is_secret(name) and secret != HIDDEN:
                    text = text.replace(name + separator + secret, name + separator + self._hide(secret))
        for secret in sorted(self._known, key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
        return text

    def _named(self, name: str, value: Any) -> Any:
        if not value or isinstance(value, bool) or not is_secret(name):
            return self.value(value)
        return self._hide(str(value))

    def _hide(self, secret: str) -> str:
        # Something as plain as "1" or "question" would be found in innocent text.
        if len(secret) >= (16 if secret.isalpha() else 8):
            self._known |= {secret}  # A new set, since sinks' threads read the old one.
        return HIDDEN


def without_hidden(settings: dict[str, Any]) -> dict[str, Any]:
    """Leaves hidden settings out, so that the marker is never taken for a key when the rest is used again."""
    return {
        name: without_hidden(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if value != HIDDEN
    }
