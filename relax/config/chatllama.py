"""Converts ChatLLaMA's config.yaml, and the PEFT and DeepSpeed files that it names, to the stages' settings."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import PositiveInt, TypeAdapter, ValidationError

from relax.config.files import read_settings_file, read_text
from relax.config.flags import Entries
from relax.errors import UsageError, suggestion

_SUPERVISED = {
    "model": "hf_checkpoint",
    "train_dataset_path": "prompt_data",
    "validation_dataset_path": "eval_prompt_data",
    "batch_size": "rollout_batch_size",
    "lr": "lr",
    "epochs": "num_epoch",
    "checkpoint_steps": "save_interval",
    "n_checkpoints_to_keep": "keep_checkpoints",
}
_TRAINER = {
    "actor_lr": "lr",
    "critic_lr": "critic_lr",
    "actor_eps_clip": "eps_clip",
    "critic_eps_clip": "value_clip",
    "epochs": "ppo_epochs",
    "beta_s": "entropy_coef",
    "gamma_discounted": "gamma",
    "examples_path": "prompt_data",
    "checkpoint_steps": "save_interval",
}
_GENERATION = {"model": "hf_checkpoint", "max_tokens": "rollout_max_response_len", "temperature": "rollout_temperature"}
_PEFT = {"r": "lora_rank", "lora_alpha": "lora_alpha", "target_modules": "lora_target_modules"}
_DEEPSPEED = {
    "gradient_clipping": "clip_grad",
    "optimizer.params.eps": "adam_eps",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_num_steps": "lr_warmup_iters",
}
_REASONS = {
    "max_sequence_length": "the limit is the model's context, and a longer row is skipped, never cut",
    "accelerate_enable": "--resource gives the trainer several ranks",
    "lora_dropout": "dropout stays off, so that the trainer scores tokens as they were sampled",
    "fp16.enabled": "bfloat16 is used on a GPU",
    "gradient_accumulation_steps": "an update is always batch_size rows, in as many passes as it takes",
    "critic_config.model": "the critic starts from the reward model, or else from the actor",
}
SECTIONS = ("trainer_config", "actor_config", "reward_config", "critic_config")


class _Section:
    """Keeps track of which of its keys have been converted."""

    def __init__(self, values: Any, place: str, name: str) -> None:
        if not isinstance(values, dict):
            raise UsageError(f"{place}: {name} must hold settings by name.")
        self.place, self.name, self._values = place, name, dict(_flattened(values))
        self._unused = set(self._values)

    def get(self, key: str, kind: Any = Any) -> Any:
        self._unused.discard(key)
        return self.peek(key, kind)

    def peek(self, key: str, kind: Any) -> Any:
        if (value := self._values.get(key)) in (None, "auto"):
            return None
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise UsageError(f"{self.place}: {key}: {error.errors()[0]['msg'].lower()}, but got {value!r}.") from None

    def need(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise UsageError(f"{self.place}: {self.name} has no {key}.{suggestion(key, self._unused)}")
        return value

    def renamed(self, names: dict[str, str]) -> Entries:
        found = {theirs: self.get(theirs) for theirs in names}
        return {names[key]: (value, f"{self.place}, {key}") for key, value in found.items() if value is not None}

    def left_out(self) -> Iterator[str]:
        for key in (key for key, value in self._values.items() if key in self._unused and value not in (None, False)):
            reason = _REASONS.get(f"{self.name}.{key}") or _REASONS.get(key)
            yield f"{self.name}: {key}" + (f" ({reason})" if reason else "")


def _flattened(values: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def _found(name: Any, config: Path) -> str:
    """ChatLLaMA's paths start at the project's folder, which is somewhere above its config."""
    folders = (Path(), *config.absolute().parents[:3])
    return str(next((folder / str(name) for folder in folders if (folder / str(name)).exists()), name))


def _peft(section: _Section, config: Path, read: dict[str, _Section]) -> Entries:
    section.get("peft_config_path")
    if not section.get("peft_enable", bool):
        return {}
    file = Path(_found(section.need("peft_config_path"), config))
    peft = _Section({key: value for key, (value, _) in read_settings_file(file).items()}, str(file), file.name)
    peft = read.setdefault(str(file), peft)
    peft.need("r")
    return peft.renamed(_PEFT)


def _deepspeed(section: _Section, config: Path, read: dict[str, _Section]) -> Entries:
    section.get("deepspeed_config_path")
    if not section.get("deepspeed_enable", bool):
        return {}
    file = Path(_found(section.need("deepspeed_config_path"), config))
    try:
        given = read.setdefault(str(file), _Section(json.loads(read_text(file)), str(file), file.name))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid JSON: {error}.") from None
    if (stage := given.get("zero_optimization.stage", int) or 0) not in range(4):
        raise UsageError(f"{file}: zero_optimization.stage must be from 0 to 3, not {stage}.")
    offloads = [given.get(f"zero_optimization.offload_{what}.device", str) for what in ("optimizer", "param")]
    values = {"fsdp_reshard_after_forward": stage == 3, "fsdp_cpu_offload": bool({"cpu", "nvme"} & set(offloads))}
    ours: dict[str, Any] = values | ({"dtype": "bfloat16"} if given.get("bf16.enabled", bool) else {})
    ours |= zip(
        ("adam_beta1", "adam_beta2"), given.get("optimizer.params.betas", tuple[float, float]) or (), strict=False
    )
    return given.renamed(_DEEPSPEED) | {name: (value, str(file)) for name, value in ours.items()}


def _rounds(trainer: _Section) -> Entries:
    """ChatLLaMA samples `num_examples` prompts a timestep, learns every few timesteps, and does so in batches."""
    keys = ("num_examples", "update_timesteps", "max_timesteps", "num_episodes", "batch_size")
    examples, every, timesteps, episodes, batch = (trainer.get(key, PositiveInt) for key in keys)
    sizes = {"rollout_batch_size": batch, "num_rollout": episodes}
    if examples and every:
        sizes = {"rollout_batch_size": examples * every, "global_batch_size": batch}
        sizes["num_rollout"] = episodes and max(1, episodes * (timesteps or every) // every)
    return {name: (size, trainer.place) for name, size in sizes.items() if size}


def _generation(actor: _Section) -> Entries:
    """It shortens a response to what the prompt leaves. Here the limit is fixed, so prompts get half of the room."""
    entries, room = actor.renamed(_GENERATION), actor.peek("max_sequence_length", PositiveInt)
    if room and (actor.get("max_tokens", PositiveInt) or 0) >= room:
        entries["rollout_max_response_len"] = room // 2, actor.place
    return entries


def converted(entries: Entries, config: Path) -> tuple[dict[str, Entries], list[str]]:
    """The settings of each stage that the file describes, and what has no equivalent."""
    if unknown := sorted(entries.keys() - set(SECTIONS)):
        raise UsageError(
            f"{entries[unknown[0]][1]}: ChatLLaMA has no section {unknown[0]}.{suggestion(unknown[0], SECTIONS)}"
        )
    read = {name: _Section(values, place, name) for name, (values, place) in entries.items()}
    stages: dict[str, Entries] = {}
    for stage in (stage for stage in ("reward", "actor") if f"{stage}_config" in read):
        section = read[f"{stage}_config"]
        section.need("model"), section.need("train_dataset_path")
        stages[stage] = {"num_epoch": (1, section.place)} | section.renamed(_SUPERVISED)
        stages[stage] |= _peft(section, config, read) | _deepspeed(section, config, read)
    if trainer := read.get("trainer_config"):
        if not (actor := read.get("actor_config")):
            raise UsageError(f"{config} has trainer_config, but no actor_config to say which model it trains.")
        trainer.need("examples_path")
        stages["rl"] = _generation(actor) | _peft(actor, config, read) | trainer.renamed(_TRAINER) | _rounds(trainer)
        stages["rl"] |= _deepspeed(trainer, config, read) | {"kl_coef": (0.05, trainer.place)}
    for settings in stages.values():
        for name in settings.keys() & {"hf_checkpoint", "prompt_data", "eval_prompt_data"}:
            settings[name] = _found(settings[name][0], config), settings[name][1]
        settings["rollout_shuffle"] = True, str(config)
    return stages, [line for section in read.values() for line in section.left_out()]
