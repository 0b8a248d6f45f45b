"""SGLang settings."""

from relax.config.section import Section


class SGLangSettings(Section):
    """SGLang"""

    sglang_args: dict[str, list[str]] = {}
    """Server flags by name, each with its values. On the command line, any --sglang-X is the server's --X."""
