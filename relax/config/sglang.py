"""SGLang settings."""

from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import PositiveFloat, field_validator, model_validator

from relax.config.section import Section, Words


class SGLangSettings(Section):
    """SGLang"""

    sglang_args: dict[str, list[str]] = {}
    """Server flags by name, each with its values. On the command line, any --sglang-X is the server's --X."""
    sglang_verify_weights: bool = True
    """At the first sync, and the first after an offload, prove that SGLang overwrites every parameter."""
    sglang_python: str | None = None
    """The interpreter that has SGLang. Default: SGLANG_PYTHON, else .venv-sglang on a CPU, else Relax's."""
    sglang_urls: Annotated[list[str], Words] = []
    """Servers that are already running, to use instead of starting any. SGLANG_API_KEY holds their key."""
    sglang_start_timeout: PositiveFloat = 1800.0
    """Seconds that a server may take to start."""

    @field_validator("sglang_urls")
    @classmethod
    def _plain_distinct_urls(cls, urls: list[str]) -> list[str]:
        urls = [url.rstrip("/") for url in urls]
        for position, url in enumerate(urls, 1):
            # The URL is not repeated, since what is wrong with it may be a password.
            if not _is_plain_url(url):
                raise ValueError(
                    f"URL {position} of --sglang-urls is not of the form http://HOST:PORT. "
                    "A key belongs in the variable SGLANG_API_KEY."
                )
            if urls.count(url) > 1:
                raise ValueError(f"--sglang-urls names {url} twice.")
        return urls

    @model_validator(mode="after")
    def _attached_servers_are_taken_as_they_are(self) -> Self:
        if not self.sglang_urls:
            return self
        if getattr(self, "rollout_backend", "sglang") != "sglang":
            raise ValueError("--sglang-urls needs --rollout-backend sglang.")
        if getattr(self, "colocate", False):
            raise ValueError("--colocate cannot share GPUs with the servers of --sglang-urls.")
        if getattr(self, "weight_sync", None) == "shared":
            raise ValueError("--weight-sync shared cannot reach the servers of --sglang-urls. Use collective or disk.")
        if self.sglang_args:
            raise ValueError(
                f"--sglang-{next(iter(self.sglang_args))} has no effect on the servers of --sglang-urls. "
                "Give it to them when you start them."
            )
        return self


def _is_plain_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_address and parts.scheme in ("http", "https") and not any(c in "@?#" or c.isspace() for c in url)
