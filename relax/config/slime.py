"""Says the flags of slime, and of the earlier Relax, in our settings."""

import contextlib
import os
import re
from pathlib import Path, PurePath
from typing import Any

from relax.config.core import EvaluationSettings
from relax.config.files import read_mapping
from relax.config.foreign import LACKING, MUST_BE_OFF, NOT_NEEDED
from relax.config.megatron_shape import spec_name
from relax.config.section import flag
from relax.config.sources import HeldOutSet
from relax.config.translation import Translation
from relax.errors import UsageError

PROGRAMS = ("train.py", "train_async.py")
# Those of slime and of its Megatron that differ from ours, or from those of one of our algorithms.
DEFAULTS = {"apply_chat_template": False, "input_key": "input", "weight_decay": 0.01, "lr_decay_style": "linear"}
RL_DEFAULTS = {"n_samples_per_prompt": 1, "eps_clip": 0.2, "use_tis": False}
REWARD_NAMES = {"gpqa": "choice", "multiple_choice": "choice"}
NONZERO_STD = "filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
_PARALLEL_SIZES = re.compile(r"\w+_parallel_size|sequence_parallel|decoder_\w+_pipeline_num_layers")


def translate(job: Translation, program: str | None) -> None:
    """`program`: the job was written for this one of slime's, and so has slime's defaults."""
    if program and job.values.get("moe_router_enable_expert_bias"):
        job.derive("moe_router_bias_update_rate", 0.001, "Megatron's default")
    if str(job.values.get("custom_tis_function_path")).endswith(".loss.icepop_function"):
        del job.values["custom_tis_function_path"]
        job.derive("tis_mode", "mask", "icepop_function")
    if job.values.get("critic_save") and job.values["critic_save"] == job.values.get("critic_load"):
        job.drop("critic_load")  # The critic resumes from there. Here it is a part of each checkpoint.
    _sort_out(job)
    _algorithm(job, program)
    if program:
        _defaults(job)
    _weights(job, bool(program))
    for part in (_placement, _sizes, _interruptions, _rewards, _evaluation, _server, _trainer, _variables):
        part(job)


def _sort_out(job: Translation) -> None:
    for name, value in list(job.values.items()):
        allowed, why = MUST_BE_OFF.get(name, ((), ""))
        with contextlib.suppress(TypeError, ValueError):
            value = float(value)
        if allowed and value not in allowed:
            whose = f", which is {job.origins[name]}," if name in job.origins else ""
            job.refuse(name, f"{flag(name)} {value}{whose} is not supported: {why}. Set it to {allowed[0]}.")
        elif name in NOT_NEEDED or (name in LACKING and job.values[name] in (False, None)):
            job.drop(name)
        elif name in LACKING:
            job.lack(name, LACKING[name])


def _algorithm(job: Translation, program: str | None) -> None:
    values = job.values
    if values.get("loss_type") == "sft_loss":
        job.replace("algorithm", "sft", "--loss-type sft_loss")
        del values["loss_type"]
        for name in ("debug_train_only", "disable_compute_advantages_and_returns"):
            job.drop(name)
    elif values.get("loss_type", "policy_loss") != "policy_loss":
        job.lack("loss_type", "write the loss as a --policy-loss")
    job.drop("loss_type")
    algorithm = values.get("algorithm", "grpo")

    function = str(values.get("rollout_function_path") or "")
    if function.endswith(".generate_rollout_fully_async"):
        job.derive("fully_async", True, "--rollout-function-path")
        job.remarks.append("slime's fully asynchronous rollout has no bound on staleness. Here max_staleness is one")
    elif function and not function.endswith(f".{'sft' if algorithm == 'sft' else 'sglang'}_rollout.generate_rollout"):
        job.lack("rollout_function_path", "a rollout of your own is a --custom-generate-function-path, or an --agent")
    job.drop("rollout_function_path")
    if program == "train_async.py" and algorithm != "sft":
        job.derive("max_staleness", 1, "train_async.py generates one step ahead")

    whitens = algorithm in ("ppo", "reinforce_pp", "reinforce_plus_plus")
    if values.get("normalize_advantages") and not whitens:
        job.lack("normalize_advantages", f"{algorithm} does not whiten a step's advantages")
    elif program and whitens and "normalize_advantages" not in values:
        values["normalize_advantages"] = False
        job.refuse(
            "normalize_advantages", f"{algorithm} always whitens its advantages here. Add --normalize-advantages."
        )
    job.drop("normalize_advantages")
    if values.get("disable_compute_advantages_and_returns"):
        job.lack("disable_compute_advantages_and_returns", f"{algorithm} needs them")
    job.drop("disable_compute_advantages_and_returns")
    if str(values.get("dynamic_sampling_filter_path")).endswith(NONZERO_STD):
        job.replace("dynamic_sampling_filter_path", "nonzero_std", "check_reward_nonzero_std is built in")


def _defaults(job: Translation) -> None:
    values, algorithm = job.values, job.values.get("algorithm", "grpo")
    defaults: dict[str, Any] = DEFAULTS | {"calculate_per_token_loss": False}
    if algorithm == "sft":
        del defaults["apply_chat_template"]  # slime's SFT always renders the messages.
    else:
        defaults |= RL_DEFAULTS | {"eps_clip_high": values.get("eps_clip", 0.2)}
        defaults |= {"tis_mode": "truncate"} if values.get("use_tis") else {}
        defaults |= {"kl_loss_coef": 0.0, "kl_loss_type": "k1"} if values.get("use_kl_loss") else {}
        defaults |= {"kl_penalty_type": values["kl_loss_type"]} if {"kl_coef", "kl_loss_type"} <= values.keys() else {}
        defaults |= {"lambd": 1.0} if algorithm == "ppo" else {}
        if values.keys() & {"eval_prompt_data", "eval_config"}:
            defaults["eval_temperature"] = values.get("rollout_temperature", 1.0)
        if "rollout_max_response_len" not in values:
            reason = "slime samples to the end of the context unless told. Give --rollout-max-response-len."
            job.refuse("rollout_max_response_len", reason)
    for name, value in defaults.items():
        job.derive(name, value, "slime's default")
    if "num_rollout" in values:
        job.drop("num_epoch")
    values.setdefault("actor_num_nodes", 1)


def _count(job: Translation, name: str) -> int | None:
    """Takes a positive number out of the job."""
    if name not in job.values:
        return None
    if not (str(value := job.values[name]).isdecimal() and int(value)):
        job.refuse(name, f"{job.spelt(name)} takes a positive whole number, not {value!r}.")
        return None
    return int(job.values.pop(name))


def _placement(job: Translation) -> None:
    values = job.values
    nodes, each, rollout = (
        _count(job, name) for name in ("actor_num_nodes", "actor_num_gpus_per_node", "rollout_num_gpus")
    )
    if nodes or each or rollout:
        actor, algorithm = (nodes or 1) * (each or 8), values.get("algorithm")
        roles = {"actor": [1, actor]} | ({"critic": [1, 0]} if algorithm == "ppo" else {})
        roles |= {"rollout": [1, rollout or actor]} if algorithm != "sft" else {}
        job.derive("resource", roles, "--actor-num-nodes, --actor-num-gpus-per-node and --rollout-num-gpus")
    if values.get("update_weight_transport") == "disk":
        job.derive("weight_sync", "disk", "--update-weight-transport")
    job.drop("update_weight_transport")


def _sizes(job: Translation) -> None:
    values = job.values
    updates, context = _count(job, "num_steps_per_rollout"), _count(job, "rollout_max_context_len")
    with contextlib.suppress(TypeError, ValueError):  # Validation names a size that is no number.
        if updates:
            _updates(job, updates, int(values.get("rollout_batch_size", 8)) * _group_size(values))
        if context and values.get("custom_generate_function_path"):
            job.derive("max_episode_tokens", context, "--rollout-max-context-len")
        elif context and (room := context - int(values.get("rollout_max_response_len", 512))) > 0:
            job.derive("rollout_max_prompt_len", room, "what --rollout-max-context-len leaves beside a response")
        elif context:
            values["rollout_max_context_len"] = context
            job.lack("rollout_max_context_len", "it must hold a prompt and all of --rollout-max-response-len")
    if "rollout_seed" in values:
        job.derive("seed", values.pop("rollout_seed"), "--rollout-seed")


def _group_size(values: dict[str, Any]) -> int:
    return int(values.get("n_samples_per_prompt", 1 if values.get("algorithm") in ("sft", "ppo") else 8))


def _updates(job: Translation, updates: int, samples: int) -> None:
    stated = int(job.values.get("global_batch_size") or samples // updates)
    if stated * updates == samples:
        job.derive("global_batch_size", stated, f"--num-steps-per-rollout {updates}")
        return
    job.values["num_steps_per_rollout"] = updates
    batches = f"batches of --global-batch-size {stated}" if "global_batch_size" in job.values else "equal batches"
    job.refuse("num_steps_per_rollout", f"--num-steps-per-rollout: {samples} samples are not {updates} {batches}.")


def _interruptions(job: Translation) -> None:
    """A response is interrupted once for each weight version that it outlasts."""
    if not (most := _count(job, name := "partial_rollout_max_aborted_count")) or not job.values.get("partial_rollout"):
        return
    staleness = job.values.get("max_staleness", 0 if job.values.get("mask_offpolicy_in_partial_rollout") else 1)
    if str(staleness).isdecimal() and 1 <= int(staleness) <= most:
        job.not_needed.append(flag(name))
    else:
        job.values[name] = most
        job.lack(name, f"only a --max-staleness from 1 to {most} bounds how often a response is interrupted")


def _weights(job: Translation, starts_from_it: bool) -> None:
    """slime's trainer starts from --ref-load, as a rule a Hugging Face model converted to Megatron's format."""
    model, start = (PurePath(str(job.values.get(name) or "")) for name in ("hf_checkpoint", "ref_load"))
    if starts_from_it and job.values.get("load") and PurePath(str(job.values["load"])) == model:
        job.drop("load")
    source = re.sub(r"[_-]torch[_-]dist$", "", start.name)
    is_converted = source != start.name and not os.path.isfile(start / "config.json")  # noqa: PTH113 (never raises)
    if not (start.name and (is_converted or starts_from_it)):
        return
    if model.name.lower() == f"{source}-fp8".lower():
        origin = f"the source of --ref-load, which slime trains. Its engines ran {model.name}, and ours run this"
        job.replace("hf_checkpoint", str(model.with_name(source)), origin)
    elif model.name.lower() != source.lower():
        reason = f"slime starts from it, and by its name it is not {model.name}. Give the Hugging Face model to start"
        job.lack("ref_load", f"{reason} from as --hf-checkpoint, and leave --ref-load out")
    job.drop("ref_load")


def _rewards(job: Translation) -> None:
    name = job.values.get("rm_type")
    if isinstance(name, str) and name in REWARD_NAMES and not job.values.get("custom_rm_path"):
        job.replace("rm_type", REWARD_NAMES[name], f"--rm-type {name}")


def _evaluation(job: Translation) -> None:
    values = job.values
    keys = {f"eval_{key}": key for key in ("input_key", "label_key", "tool_key", "reward_key", "max_prompt_len")}
    own = {key: values.pop(name) for name, key in keys.items() if name in values}
    if path := values.get("eval_config"):
        try:
            job.replace("eval_prompt_data", _sets_of(Path(path), own), f"--eval-config {path}")
        except UsageError as error:
            job.refuse("eval_config", f"--eval-config: {error}")
    elif own and values.get("eval_prompt_data"):
        with contextlib.suppress(ValueError):
            sets = EvaluationSettings(eval_prompt_data=values["eval_prompt_data"]).eval_prompt_data
            entries = {
                name: dict(each) if isinstance(each, HeldOutSet) else {"path": each} for name, each in sets.items()
            }
            origin = ", ".join(flag(name) for name, key in keys.items() if key in own)
            job.replace("eval_prompt_data", {name: own | each for name, each in entries.items()}, origin)
    values.pop("eval_config", None)


def _sets_of(path: Path, own: dict[str, Any]) -> dict[str, Any]:
    top = {name: value for name, (value, _) in read_mapping(path, "eval: {datasets: [...]}").items()}
    try:
        config = top.get("eval", top)
        listed = config["datasets"]
        named = listed if isinstance(listed, dict) else {each["name"]: each for each in listed}
        sets = {name: own | config.get("defaults", {}) | each for name, each in named.items()}
    except (AttributeError, KeyError, TypeError):
        raise UsageError(f"{path} must have `datasets`, each with a name and a path.") from None
    for each in sets.values():
        each.pop("name", None)
        each |= {"rm_type": REWARD_NAMES[each["rm_type"]]} if str(each.get("rm_type")) in REWARD_NAMES else {}
    return sets


def _server(job: Translation) -> None:
    """Some --sglang-X flags are for slime's router and its groups of servers, or do what we do anyway."""
    flags = job.values.get("sglang_args")
    if not isinstance(flags, dict):
        return
    theirs = [
        name
        for name, words in flags.items()
        if name.startswith("router-") or name == "server-concurrency" or (name, words) == ("load-format", ["dummy"])
    ]
    job.values["sglang_args"] = {name: words for name, words in flags.items() if name not in theirs}
    job.not_needed += [f"--sglang-{name}" for name in theirs]


def _trainer(job: Translation) -> None:
    """The Megatron trainer has no family for the dense GLM-4, which the torch trainer takes."""
    if spec_name(job.values.get("spec")) == "glm4" and "train_backend" not in job.values:
        job.replace("train_backend", "torch", "the Megatron trainer has no GLM-4 of --spec, so it is sharded by FSDP")
        for name in filter(_PARALLEL_SIZES.fullmatch, list(job.values)):
            job.drop(name)


def _variables(job: Translation) -> None:
    for name, variable in (("wandb_key", "WANDB_API_KEY"), ("wandb_host", "WANDB_BASE_URL")):
        if value := job.values.pop(name, None):
            job.variables[variable] = str(value)
