"""SGLang settings."""

from typing import Annotated

from pydantic import PositiveFloat

from relax.config.section import Section, Words


class SGLangSettings(Section):
    """SGLang"""

    sglang_args: dict[str, list[str]] = {}
    """Server flags by name, each with its values. On the command line, any --sglang-X is the server's --X."""
    sglang_python: str | None = None
    """The interpreter that has SGLang. Default: on a CPU, that of scripts/setup-sglang-cpu.sh; otherwise Relax's."""
    sglang_urls: Annotated[list[str], Words] = []
    """Servers that are already running, to use instead of starting any. SGLANG_API_KEY holds their key."""
    sglang_start_timeout: PositiveFloat = 1800.0
    """Seconds that a server may take to start."""
