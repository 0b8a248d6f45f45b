"""The settings that change a job's memory and not its result, and the smallest change of them that fits."""

import contextlib
import itertools
import json
import math
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from relax.backends.megatron.layout import Layout, check_layout, working_layouts
from relax.backends.sglang.check import check_model
from relax.backends.sglang.command import passed_through
from relax.config.placement import Role
from relax.config.section import flag
from relax.errors import UsageError
from relax.preflight.memory.job import Job
from relax.preflight.memory.stages import CLOSE, FRACTION, engine_stages, scoring_stages, trainer_stages
from relax.preflight.memory.trainer import trainer_memory

Changes = dict[str, Any]
"""New values of settings."""

MOST_STAGES, MOST_CONTEXT_RANKS = 16, 8
BUDGETS = (4096, 8192, 16_384, 32_768)
FRACTIONS = (0.9, 0.85, 0.8, 0.7, 0.6, 0.5, 0.4)
# How much of a change each setting is, where that is not 1.
WEIGHTS = {"sequence_parallel": 0.3, "decoder_last_pipeline_num_layers": 0.3, "max_tokens_per_gpu": 0.6}
WEIGHTS |= {"recompute_granularity": 0.7, "optimizer_cpu_offload": 0.8, "sglang_args": 0.5}


def as_flags(changes: Changes) -> str:
    words = []
    for name, value in changes.items():
        if name == "sglang_args":
            words += [f"--sglang-{FRACTION}", *value[FRACTION]] if FRACTION in value else []
        elif value is True:
            words.append(flag(name))
        elif isinstance(value, list):
            words += [flag(name), *value]
        elif value:
            words += [flag(name), json.dumps(value) if isinstance(value, dict) else str(value)]
    return shlex.join(words)


def parallel_choices(job: Job) -> Iterator[tuple[Layout, Changes]]:
    """The trainer's tensor parallelism stays within a node."""
    settings, model, ranks = job.settings, job.shape.architecture, job.layout.ranks
    if settings.train_backend != "megatron":
        yield Layout(ranks), {}
        return
    # No flag takes back an uneven stage that the job has.
    wanted = Layout.of(settings, model, ranks)
    for layout in working_layouts(wanted, model, expert_tensor_sizes=sorted({1, wanted.etp})):
        if job.layout.gpus_per_node % layout.tp or layout.pp > MOST_STAGES or layout.cp > MOST_CONTEXT_RANKS:
            continue
        changes = {
            "tensor_model_parallel_size": layout.tp,
            "sequence_parallel": layout.tp > 1 or settings.sequence_parallel,
            "pipeline_model_parallel_size": layout.pp,
            "decoder_last_pipeline_num_layers": layout.last_stage,
            "context_parallel_size": layout.cp,
        }
        experts = {"expert_model_parallel_size": layout.ep, "expert_tensor_parallel_size": layout.etp}
        yield layout, changes | experts if model.experts else changes


def saving_choices(job: Job, context_ranks: int, keep: Collection[str] = ()) -> list[Changes]:
    """Recomputation, offloading and the token budget. The first choice is the fastest, and the last saves the most.

    `keep`: the settings that none may change.
    """
    settings, is_megatron = job.settings, job.settings.train_backend == "megatron"
    least = 256 * math.ceil(job.longest / context_ranks / 256)
    budgets = [{"max_tokens_per_gpu": size} for size in (*reversed(BUDGETS), least) if size >= least]
    recompute: list[Changes] = [{}, {"recompute_granularity": "full"}]
    offload: list[Changes] = [{}, {"optimizer_cpu_offload" if is_megatron else "fsdp_cpu_offload": True}]
    if settings.recompute_method == "block" or settings.recompute_num_layers > 1:
        recompute[1] |= {"recompute_method": "uniform", "recompute_num_layers": 1}
    if not is_megatron:
        recompute = recompute[: 1 if settings.use_rollout_routing_replay else 2]
        offload = offload[: 2 if job.layout.ranks > 1 else 1]
    budgets = [{}] if settings.optimizer_in_backward else budgets
    if any(name.startswith("recompute") or name == "activation_checkpointing" for name in keep):
        recompute = [{}]
    kinds = ([each for each in kind if each.keys().isdisjoint(keep)] or [{}] for kind in (recompute, offload, budgets))
    return [a | b | c for a, b, c in itertools.product(*kinds)]


def engine_sizes(job: Job) -> Iterator[int]:
    """The GPUs that an SGLang engine could have: an even share of a node, or whole nodes."""
    node, gpus = job.layout.gpus_per_node, job.layout.engines * job.layout.gpus_per_engine
    for size in range(1, gpus + 1):
        if gpus % size == 0 and (node % size == 0 or size % node == 0):
            with contextlib.suppress(UsageError):
                check_model(job.settings, job.shape.config, size)
                yield size


def engine_choices(job: Job) -> Iterator[Changes]:
    if job.settings.rollout_backend == "sglang":
        own = passed_through(job.settings)
        shares = [own, *(own | {FRACTION: [str(share)]} for share in FRACTIONS)]
        for size, flags in itertools.product(engine_sizes(job), shares):
            yield {"rollout_num_gpus_per_engine": size, "sglang_args": flags}


def _judge_choices(job: Job) -> Iterator[Changes]:
    replicas = next((each.replicas for each in job.layout.served if each.role == "genrm"), 0)
    for size in (1, 2, 4, 8) if replicas and job.settings.resource else ():
        resource = job.settings.resource | {"genrm": (1, replicas * size)}
        yield {"genrm_num_gpus_per_engine": size, "resource": resource}


def trainer_fits(job: Job, capacity: float, share: float = 1.0) -> bool:
    """The layers are run only if the rough estimate fits."""
    if not (job.layout.ranks and job.layout.trainer_on_gpu):
        return True
    for each in [replace(job, counted=False), job][: 1 + job.counted]:
        if not all(stage.fits(share) for stage in trainer_stages(each, trainer_memory(each), capacity)):
            return False
    return has_a_valid_layout(job)


def has_a_valid_layout(job: Job) -> bool:
    try:
        if job.settings.train_backend == "megatron" and job.layout.ranks:
            check_layout(job.settings, job.shape.config, job.layout.ranks)
    except UsageError:
        return False
    return True


def holds(job: Job, changes: Changes, condition: Callable[[Job], bool]) -> bool:
    """False also if the roles cannot be placed with the changes."""
    try:
        changed = job.changed(changes)
    except UsageError:
        return False
    return condition(changed)


def _nearest(job: Job, choices: Iterable[Changes], fits: Callable[[Job], bool]) -> Changes | None:
    def new(changes: Changes) -> Changes:
        return {name: value for name, value in changes.items() if value != getattr(job.settings, name)}

    def distance(changes: Changes) -> float:
        pairs = [(getattr(job.settings, name), value) for name, value in changes.items()]
        steps = sum(abs(math.log2(old / value)) for old, value in pairs if type(old) is type(value) is int)
        return sum(WEIGHTS.get(name, 1) for name in changes) + steps / 10

    return next((each for each in sorted([{}, *map(new, choices)], key=distance) if holds(job, each, fits)), None)


def _trainer_choices(job: Job, capacity: float) -> Iterator[Changes]:
    for layout, parallel in parallel_choices(job) if job.layout.ranks else ():
        savings = saving_choices(job, layout.cp)
        if holds(replace(job, counted=False), parallel | savings[-1], lambda lean: trainer_fits(lean, capacity)):
            for saving in savings:
                yield parallel | saving
                yield parallel | {name: value for name, value in saving.items() if name != "max_tokens_per_gpu"}


def _with_more_gpus(job: Job, factor: int, roles: Iterable[str]) -> Changes:
    layout = job.layout
    placed: dict[Role, tuple[int, int]] = {
        "actor": (1, layout.ranks),
        "rollout": (1, layout.engines * layout.gpus_per_engine),
    }
    resource = job.settings.resource or {role: size for role, size in placed.items() if size[1]}
    if not job.settings.resource and job.settings.algorithm_spec.use_critic:
        resource["critic"] = resource["actor"]
    more = {role: (count, gpus * (factor if role in roles else 1)) for role, (count, gpus) in resource.items()}
    return {"resource": more} | ({"colocate": True} if layout.colocate and not job.settings.colocate else {})


def engines_fit(job: Job, capacity: float, share: float = 1.0) -> bool:
    return all(stage.fits(share) for stage in engine_stages(job, capacity))


def _scorers_fit(job: Job, capacity: float, share: float) -> bool:
    return all(stage.fits(share) for stage in scoring_stages(job, capacity))


def smallest_change(job: Job, capacity: float) -> Changes | None:
    """It prefers one that leaves room to spare, and takes more GPUs only if none fits on those that the job has."""
    parts: list[tuple[tuple[str, ...], Callable[[Job], Iterable[Changes]], Callable[[Job, float, float], bool]]] = [
        (("rollout",), engine_choices, engines_fit),
        (("actor", "critic"), lambda each: _trainer_choices(each, capacity), trainer_fits),
        ((), _judge_choices, _scorers_fit),
    ]
    found: Changes = {}
    for roles, choices, fits in parts:
        if fits(job, capacity, 1.0):
            continue
        roles = ("actor", "critic", "rollout") if roles and job.layout.colocate else roles
        factors = (1, 2, 4, 8, 16) if roles and not job.settings.in_process else (1,)
        for factor, share in itertools.product(factors, (CLOSE, 1.0)):
            more = _with_more_gpus(job, factor, roles) if factor > 1 else {}
            larger = job.changed(more)
            changes = _nearest(larger, choices(larger), lambda each: fits(each, capacity, share))  # noqa: B023
            if changes is not None:
                job, found = larger.changed(changes), found | more | changes
                break
        else:
            return None
    return found if engines_fit(job, capacity) else None
