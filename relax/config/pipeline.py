"""The settings file of `relax rlhf`: settings that all stages share, and a section for each stage."""

from dataclasses import dataclass, field
from pathlib import Path

from relax.config.chatllama import converted
from relax.config.files import located, read_settings_file
from relax.config.flags import Entries
from relax.errors import UsageError

ALGORITHMS = {"reward": "reward", "actor": "sft", "rl": "ppo"}
"""The stages in their order, and what each trains with unless it says otherwise."""


@dataclass
class Pipeline:
    stages: dict[str, Entries]
    left_out: list[str] = field(default_factory=list)
    """What a converted file asked for that has no equivalent, one line each."""


def read_pipeline(path: Path) -> Pipeline:
    entries = read_settings_file(path)
    if any(name.endswith("_config") and name.startswith(("actor", "trainer", "reward", "critic")) for name in entries):
        stages, left_out = converted(entries, path)
        return Pipeline(stages, left_out)
    shared = {name: entry for name, entry in entries.items() if name not in ALGORITHMS}
    stages = {}
    for stage in (stage for stage in ALGORITHMS if stage in entries):
        section, place = entries[stage]
        if not isinstance(section, dict):
            raise UsageError(f"{place}: {stage} must hold settings, such as prompt_data, indented below it.")
        own = {str(key).replace("-", "_"): value for key, value in section.items()}
        stages[stage] = shared | {
            name: (located(name, v, path.parent), f"{place}, in {stage}") for name, v in own.items()
        }
    if not stages:
        raise UsageError(
            f"{path} has none of the sections {', '.join(ALGORITHMS)}, and is no config.yaml of ChatLLaMA."
        )
    return Pipeline(stages)
