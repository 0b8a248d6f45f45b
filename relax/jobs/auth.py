"""Finds, creates and reloads Ray's auth token."""

import os
import secrets
from pathlib import Path

from relax.errors import UsageError


def default_token_file() -> Path:
    return Path.home() / ".ray" / "auth_token"


def auth_is_off() -> bool:
    return os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled"


def find_token() -> str | None:
    """Returns the token that Ray would load, searching the same places in the same order."""
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return _checked(token, "RAY_AUTH_TOKEN")
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    file = Path(named) if named else default_token_file()
    if not named and not file.exists():
        return None
    try:
        token = file.read_bytes().strip().decode("latin-1")
    except OSError as error:
        raise UsageError(f"cannot read the auth token in {file}: {error.strerror}.") from None
    if named and not token:
        raise UsageError(f"RAY_AUTH_TOKEN_PATH names {file}, which is empty.")
    return _checked(token, str(file)) or None


def _checked(token: str, source: str) -> str:
    # HTTP and gRPC libraries refuse such a header with a message that quotes it.
    if not (token.isascii() and token.isprintable()):
        raise UsageError(f"the auth token in {source} must be one line of plain ASCII, without a byte-order mark.")
    return token


def write_new_token(file: Path) -> None:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(file, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
        stream.write(secrets.token_hex(32))
    file.chmod(0o600)


def reload_ray_auth() -> None:
    """Makes Ray read its auth variables again. It keeps their first values for the life of the process."""
    from ray._raylet import AuthenticationTokenLoader, Config

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
