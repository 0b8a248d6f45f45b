"""Says a job of verl's `main_ppo`, which is Hydra's `key=value` overrides, in our settings."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import yaml

from relax.config.translation import Translation
from relax.config.verl_keys import NOT_NEEDED, ONLY_THE_DEFAULT, RENAMED
from relax.errors import UsageError

ALGORITHMS = {"gae": "ppo", "grpo": "grpo", "rloo": "rloo", "reinforce_plus_plus": "reinforce_pp"}
LOSSES = {"vanilla": "clipped", "gspo": "gspo", "cispo": "cispo", "sapo": "sapo"}
AGGREGATIONS = {"token-mean": "token", "seq-mean-token-mean": "sample", "seq-mean-token-sum-norm": "constant"}
KL_TYPES = {
    "kl": "k1",
    "k1": "k1",
    "mse": "k2",
    "k2": "k2",
    "k3": "low_var_kl",
    "low_var_kl": "low_var_kl",
    "abs": "abs",
}
TRACKERS = ("wandb", "tensorboard", "mlflow", "clearml")
OWN_REWARD = "verl.utils.reward_score.default_compute_score"
_WORDS = {"true": True, "false": False, "null": None}


def _spelt(key: str) -> str:
    return re.sub(r"^A\.", "actor_rollout_ref.", key)


def _value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"-?(0|[1-9]\d*)", text):
        return int(text)
    return yaml.safe_load(text) if text.startswith(("[", "{", "'", '"')) else text


class _Overrides:
    """Each key is taken out of the job as it is read, so that what is left over was not understood."""

    def __init__(self, job: Translation) -> None:
        self.job = job

    def peek(self, key: str, default: Any = None) -> Any:
        return default if (value := self.job.values.get(_spelt(key))) is None else value

    def take(self, key: str, default: Any = None) -> Any:
        value = self.peek(key, default)
        self.job.values.pop(_spelt(key), None)
        return value

    def number(self, key: str, default: float) -> float:
        try:
            return float(self.peek(key, default))
        except (TypeError, ValueError):
            raise UsageError(f"{_spelt(key)} takes a number, not {self.peek(key)!r}.") from None
        finally:
            self.take(key)

    def set(self, name: str, value: Any, key: str) -> None:
        self.job.replace(name, value, _spelt(key))

    def rename(self, key: str, name: str, default: Any = None, choices: dict[str, str] | None = None) -> None:
        stated, value = self.peek(key) is not None, self.peek(key, default)
        if choices and str(value) not in choices:
            self.job.lack(_spelt(key), f"these are: {', '.join(choices)}")
        elif self.take(key, default) is not None:
            self.set(name, choices[value] if choices else value, key + " by default" * (not stated))

    def drop_matching(self, pattern: str) -> None:
        for key in [key for key in self.job.values if re.search(pattern, key)]:
            self.job.drop(key)

    def under(self, prefix: str) -> dict[str, Any]:
        keys = [key for key in self.job.values if key.startswith(f"{prefix}.")]
        return {key.removeprefix(f"{prefix}."): self.job.values.pop(key) for key in keys}


def translate(words: Sequence[str]) -> Translation:
    job = Translation()
    config, rest = "ppo_trainer", iter(words)
    for word in filter(str.strip, rest):
        key, equals, text = word.lstrip("+").partition("=")
        if key in ("--config-name", "-cn", "--config-path", "-cp"):
            text = text if equals else next(rest, "")
            config = text.removesuffix(".yaml") if key in ("--config-name", "-cn") else config
            continue
        if not equals or "." not in key:
            raise UsageError(f"verl's main_ppo takes section.key=value, and {word!r} is not that.")
        try:
            job.values[key] = _value(text)
        except yaml.YAMLError:
            raise UsageError(f"{key}: {text!r} is not a list, a mapping or a quoted text.") from None
        if "${" in text:
            job.lack(key, "Hydra's interpolations are not read. Give the value")
    if config not in ("ppo_trainer", "ppo_megatron_trainer"):
        job.values["hydra.config_name"] = config
        job.lack("hydra.config_name", "what that file sets was not read. Give it as key=value")

    keys = _Overrides(job)
    for key, (name, default) in RENAMED.items():
        keys.rename(key, name, default)
    _placement(keys, "megatron" in (keys.peek("A.actor.strategy"), *config.split("_")))
    for part in (_algorithm, _kl, _optimizer, _critic, _lora, _data, _reward, _run):
        part(keys)
    _leftovers(job)
    return job


def _placement(keys: _Overrides, megatron: bool) -> None:
    gpus = int(keys.number("trainer.nnodes", 1) * keys.number("trainer.n_gpus_per_node", 8))
    critic = {"critic": [1, 0]} if keys.peek("algorithm.adv_estimator", "gae") == "gae" else {}
    keys.set("resource", {"actor": [1, gpus], **critic, "rollout": [1, gpus]}, "trainer.nnodes x n_gpus_per_node")
    keys.set("colocate", True, "verl's hybrid engine")
    keys.set("train_backend", "megatron" if megatron else "torch", f"verl's {'Megatron' if megatron else 'FSDP'}")
    keys.set("rollout_backend", "sglang", f"in place of {keys.take('A.rollout.name', 'its engine')}")
    if keys.take("A.model.enable_gradient_checkpointing", True) and not megatron:
        keys.set("activation_checkpointing", True, "A.model.enable_gradient_checkpointing")


def _algorithm(keys: _Overrides) -> None:
    values = keys.job.values
    keys.rename("algorithm.adv_estimator", "algorithm", "gae", ALGORITHMS)
    keys.rename("A.actor.policy_loss.loss_mode", "policy_loss", "vanilla", LOSSES)
    keys.rename("A.actor.loss_agg_mode", "loss_aggregation", "token-mean", AGGREGATIONS)
    if values.get("policy_loss") == "clipped":
        keys.rename("A.actor.clip_ratio_c", "eps_clip_c", 3.0)
    for key in ("A.actor.clip_ratio", "A.actor.clip_ratio_c"):  # verl reads clip_ratio only if the bounds are null.
        keys.job.drop(_spelt(key))
    if not keys.take("algorithm.norm_adv_by_std_in_grpo", True):
        keys.set("disable_grpo_std_normalization", True, "algorithm.norm_adv_by_std_in_grpo")
    if isinstance(group := values["n_samples_per_prompt"], int):
        samples = int(keys.number("A.actor.ppo_mini_batch_size", 256)) * group
        keys.set("global_batch_size", samples, "A.actor.ppo_mini_batch_size x rollout.n")
    correction = "algorithm.rollout_correction.rollout_is"
    if keys.peek(correction) == "token":
        keys.set("use_tis", bool(keys.take(correction)), correction)
        keys.rename(f"{correction}_threshold", "tis_clip")
    keys.job.drop(f"{correction}_threshold")


def _kl(keys: _Overrides) -> None:
    if keys.job.values.get("use_kl_loss"):
        keys.rename("A.actor.kl_loss_type", "kl_loss_type", "low_var_kl", KL_TYPES)
    if keys.take("algorithm.use_kl_in_reward"):
        keys.rename("algorithm.kl_ctrl.kl_coef", "kl_coef", 0.001)
        keys.rename("algorithm.kl_penalty", "kl_penalty_type", "kl", KL_TYPES)
        if keys.take("algorithm.kl_ctrl.type") == "adaptive":
            keys.rename("algorithm.kl_ctrl.target_kl", "kl_target", 0.1)
            keys.rename("algorithm.kl_ctrl.horizon", "kl_horizon", 10_000)
    keys.drop_matching(r"\.kl_(ctrl\.\w+|penalty|loss_type)$")


def _optimizer(keys: _Overrides) -> None:
    values = keys.job.values
    if isinstance(betas := keys.peek("A.actor.optim.betas"), list) and len(betas) == 2:
        for name, beta in zip(("adam_beta1", "adam_beta2"), keys.take("A.actor.optim.betas"), strict=True):
            keys.set(name, beta, "A.actor.optim.betas")
    steps, share = (keys.number(f"A.actor.optim.lr_warmup_steps{end}", 0) for end in ("", "_ratio"))
    sizes = [values.get(name) for name in ("rollout_batch_size", "n_samples_per_prompt", "global_batch_size")]
    if steps > 0 and all(isinstance(size, int) and size > 0 for size in sizes):
        updates = (
            int(steps) * values["rollout_batch_size"] * values["n_samples_per_prompt"] // values["global_batch_size"]
        )
        keys.set("lr_warmup_iters", updates, "A.actor.optim.lr_warmup_steps x the updates of a step")
    elif share:
        keys.set("lr_warmup_fraction", share, "A.actor.optim.lr_warmup_steps_ratio")


def _critic(keys: _Overrides) -> None:
    job = keys.job
    if job.values.get("algorithm") != "ppo":
        keys.drop_matching(r"^critic\.")
        job.drop("algorithm.lam")
        job.drop("trainer.critic_warmup")
        return
    keys.rename("critic.model.path", "critic_load")
    keys.rename("critic.optim.lr", "critic_lr", 1e-5)
    keys.rename("critic.cliprange_value", "value_clip", 0.5)
    keys.rename("algorithm.lam", "lambd", 1.0)
    # verl's actor learns from the step of this number on.
    if (first := int(keys.number("trainer.critic_warmup", 0))) > 1:
        keys.set("num_critic_only_steps", first - 1, "trainer.critic_warmup")
    ratio = "critic.optim.lr_warmup_steps_ratio"
    if not (share := keys.number(ratio, 0)):
        keys.set("critic_lr_warmup_iters", 0, f"{ratio} of 0")
    elif share != job.values.get("lr_warmup_fraction"):
        job.values[ratio] = share
        job.lack(ratio, "give the critic's warm-up in updates, as critic_lr_warmup_iters")


def _lora(keys: _Overrides) -> None:
    for rank, alpha, default in (("lora_rank", "lora_alpha", 16), ("lora.rank", "lora.alpha", 32)):
        if keys.peek(f"A.model.{rank}"):
            keys.rename(f"A.model.{rank}", "lora_rank")
            keys.rename(f"A.model.{alpha}", "lora_alpha", default)
        keys.take(f"A.model.{rank}")
        keys.take(f"A.model.{alpha}")
    if isinstance(keys.peek("A.model.target_modules"), list):
        keys.rename("A.model.target_modules", "lora_target_modules")


def _paths(value: Any) -> list[str]:
    return [str(path) for path in (value if isinstance(value, list) else [value]) if path]


def _data(keys: _Overrides) -> None:
    keys.set("apply_chat_template", True, "verl always does")
    if variables := keys.under("data.apply_chat_template_kwargs"):
        keys.set("apply_chat_template_kwargs", variables, "data.apply_chat_template_kwargs")
    if media := {kind: column for kind in ("image", "video") if (column := keys.take(f"data.{kind}_key"))}:
        keys.set("multimodal_keys", media, "data.image_key and video_key")
    files = _paths(keys.take("data.val_files"))
    names = [PurePath(file).parent.name or "eval" for file in files]
    names = [name if names.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(names, 1)]
    if files:
        keys.set("eval_prompt_data", dict(zip(names, files, strict=True)), "data.val_files")
    temperature = keys.number("A.rollout.val_kwargs.temperature", 0)
    samples = keys.take("A.rollout.val_kwargs.do_sample", False)
    keys.set("eval_temperature", temperature * bool(samples), "A.rollout.val_kwargs")


def _reward(keys: _Overrides) -> None:
    job, function = keys.job, keys.take("custom_reward_function.name", "compute_score")
    files = [*_paths(job.values.get("prompt_data")), *job.values.get("eval_prompt_data", {}).values()]
    kinds = {_kind_of(file) for file in files}
    if keys.take("reward_model.enable"):
        keys.rename("reward_model.model.path", "reward_model")
        job.remarks.append("the reward model takes a GPU of its own, where verl's shares the actor's")
    elif file := keys.take("custom_reward_function.path"):
        keys.set("custom_rm_path", f"{file}:{function}", "custom_reward_function")
    elif len(kinds) == 1 and (kind := kinds.pop()):
        keys.set("rm_type", kind, "verl chooses by each row's data_source, and this goes by the files' names")
        job.remarks.append(
            f"our {kind} reward compares answers in its own way. For verl's own scores, install verl, and give "
            f"custom_rm_path: {OWN_REWARD}"
        )
    else:
        keys.set("custom_rm_path", OWN_REWARD, "verl's reward for each row's data_source, which needs verl installed")
    job.drop("reward_model.model.path")

    if keys.peek("reward_model.reward_manager", "naive") in ("naive", "prime", "dapo"):
        is_dapo = keys.take("reward_model.reward_manager") == "dapo"
        buffer = "reward_model.reward_kwargs.overlong_buffer_cfg"
        if is_dapo and keys.take(f"{buffer}.enable"):
            keys.rename(f"{buffer}.len", "overlong_buffer_len")
            keys.rename(f"{buffer}.penalty_factor", "overlong_penalty")
        keys.drop_matching(f"^{re.escape(buffer)}")
        if keys.peek(limit := "reward_model.reward_kwargs.max_resp_len") == job.values["rollout_max_response_len"]:
            job.drop(limit)


def _kind_of(file: str) -> str | None:
    """The built-in reward for one of the data sets that verl's examples prepare."""
    name = "/".join(PurePath(file).parts[-2:]).lower()
    return "dapo" if re.search("dapo|aime", name) else "math" if re.match(r"(gsm8k|math)/", name) else None


def _run(keys: _Overrides) -> None:
    values = keys.job.values
    if "num_rollout" not in values:
        keys.rename("trainer.total_epochs", "num_epoch", 30)
    keys.job.drop("trainer.total_epochs")
    for key, name in (("trainer.save_freq", "save_interval"), ("trainer.test_freq", "eval_interval")):
        if (every := int(keys.number(key, -1))) > 0:
            keys.set(name, every, key)
    if not keys.take("trainer.val_before_train", True):
        keys.set("skip_eval_before_train", True, "trainer.val_before_train")
    folder = f"checkpoints/{values['tb_project_name']}/{values['tb_experiment_name']}"
    keys.job.derive("run_dir", folder, "verl's default folder")
    for tracker in _paths(keys.take("trainer.logger", ["wandb"])):
        if tracker in TRACKERS:
            keys.set(f"use_{tracker}", True, "trainer.logger")
        elif tracker != "console":
            keys.job.remarks.append(f"there is no tracker for {tracker}")
    if keys.peek("trainer.resume_mode") == "resume_path":
        keys.job.lack("trainer.resume_mode", "verl's checkpoints are not read. Export one, and start from that model")
    keys.job.drop("trainer.resume_from_path")


def _leftovers(job: Translation) -> None:
    for key in [key for key in job.values if "." in key]:
        short, value = re.sub(r"^actor_rollout_ref\.", "A.", key), job.values[key]
        default, reason = ONLY_THE_DEFAULT.get(short, (None, "Relax has nothing like it"))
        if value is None or value == default or NOT_NEEDED.fullmatch(short):
            job.drop(key)
        else:
            job.lack(key, reason)
