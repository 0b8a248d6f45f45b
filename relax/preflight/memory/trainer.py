"""The peak of a trainer rank's tensors during an update, by part."""

import itertools
import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from relax.backends.megatron.layout import LOGITS_AT_ONCE, Layout
from relax.backends.packing import CPU_PASS_TOKENS
from relax.preflight.memory.job import Job, Parts
from relax.preflight.memory.layers import megatron_layers, stream_bytes, torch_layers
from relax.preflight.memory.probe import LayerBytes

# For each class of the torch trainer's kernels: the most logits at once, and how many fp32 values each then takes.
TORCH_LOGITS = {"TritonKernels": (1 << 29, 0.5), "NativeLlamaKernels": (1 << 26, 1), "plain": (math.inf, 5)}
OTHER_LOGITS = 1 << 26, 4


class Trainer(NamedTuple):
    state: Parts
    """What it certainly holds, whatever the data."""
    passing: Parts
    """What a forward and backward pass adds at its peak."""
    tokens: int
    """Of that pass, on this rank."""
    counted: bool

    @property
    def total(self) -> float:
        return sum(self.state.values()) + sum(self.passing.values())


def trainer_memory(job: Job) -> Trainer:
    """Of the fullest rank."""
    if job.settings.train_backend == "torch":
        return _torch(job)
    layout = Layout.of(job.settings, job.shape.architecture, job.layout.ranks)
    ends = list(itertools.accumulate(layout.stages(len(job.shape.layers)) or [], initial=0))
    stages = (job.shape.layers[start:end] for start, end in itertools.pairwise(ends))
    layers, counted, _ = megatron_layers(job, layout)
    by_stage = (_megatron(job, layout, index, kinds, layers) for index, kinds in enumerate(stages))
    return max(by_stage, key=lambda stage: stage.total)._replace(counted=counted)


def host_bytes(job: Job) -> float:
    """The most that the trainer's ranks on one node keep in its own memory, by offloading or while engines run."""
    if not (job.layout.ranks and job.layout.trainer_on_gpu):
        return 0
    rough = replace(job, counted=False)
    unoffloaded = job.settings.model_copy(update={"optimizer_cpu_offload": False, "fsdp_cpu_offload": False})
    whole = trainer_memory(replace(rough, settings=unoffloaded)).state
    # While a colocated engine runs, the gradients are freed and the rest is moved.
    elsewhere = whole["gradients"] if job.layout.colocate else sum(trainer_memory(rough).state.values())
    return max(sum(whole.values()) - elsewhere, 0) * min(job.layout.ranks, job.layout.gpus_per_node)


def _passes(job: Job, budget: int, replicas: int) -> tuple[int, int]:
    """The tokens of the fullest pass, and a replica's passes in an update. A sequence or a pair is never cut."""
    settings = job.settings
    uncut = job.longest * (1 + ("pairs" in settings.algorithm_spec.schemas))
    tokens = math.ceil(settings.samples_per_update / replicas) * job.longest
    most = max(min(budget, tokens, (settings.samples_per_pass or tokens) * job.longest), uncut)
    return most, math.ceil(tokens / most)


def _targets(job: Job, tokens: float) -> float:
    """The tokens of a pass whose logits are computed."""
    return 0 if job.settings.algorithm_spec.trains_scorer else tokens * (job.response / job.longest or 1)


def _with_other_models(job: Job, state: Parts, frozen_weights: float) -> Parts:
    settings = job.settings
    critic = sum(state.values()) * settings.algorithm_spec.use_critic * job.relative_size("critic_load")
    reference = frozen_weights * settings.loads_reference * job.relative_size("teacher_load", "ref_load")
    return state | {"reference": reference, "critic": critic}


def _megatron_state(job: Job, layout: Layout, stage: int, kinds: list[int]) -> Parts:
    settings, shape, model = job.settings, job.shape, job.shape.architecture
    embeddings = 1 if model.tied and layout.pp == 1 else (stage == 0) + (stage == layout.pp - 1)
    dense, experts, frozen = embeddings * shape.embedding / layout.tp, 0.0, 0.0
    for kind, count in Counter(kinds).items():
        layer = shape.kinds[kind]
        routed, unsplit = model.routed_parameters(layer), model.unsplit_parameters(layer)
        dense += count * (unsplit + (model.layer_parameters(layer) - routed - unsplit) / layout.tp)
        experts += count * routed / (layout.ep * layout.etp)
    for tower, count in shape.towers.items() if stage == 0 and shape.towers and settings.may_have_media else ():
        dense, frozen = (dense, frozen + count) if settings.freezes(tower) else (dense + count, frozen)
    weights, trained = job.width * (dense + experts + frozen), not settings.lora_rank  # An adapter is too small.
    updated = trained * (dense / (layout.dp * layout.cp) + experts / layout.expert_dp)
    has_moments = not (settings.optimizer_cpu_offload and job.layout.trainer_on_gpu)
    optimizer = updated * (4 * (job.width < 4) + 8 * has_moments)  # The master weight, and Adam's moments.
    state = {"weights": weights, "gradients": 4 * trained * (dense + experts), "optimizer": optimizer}
    return _with_other_models(job, state, weights)


def _megatron_activations(job: Job, layers: list[LayerBytes], stream: float) -> tuple[float, float]:
    """For a token: what a stage keeps of a pass, and what a layer's backward pass adds to that."""
    settings, run = job.settings, min(job.settings.recompute_num_layers, len(layers))
    if settings.recompute == "full" and (settings.recompute_method == "uniform" or run == len(layers)):
        run = max(n for n in range(1, run + 1) if len(layers) % n == 0) if settings.recompute_method == "uniform" else 1
        largest = max(layers, key=lambda layer: layer.peak)
        return (len(layers) / run + 1) * stream, (run - 1) * largest.kept + largest.peak
    recomputed = run * (settings.recompute == "full")
    kept = (recomputed + 1) * stream + sum(layer.kept for layer in layers[recomputed:])
    return kept, max(layer.peak - layer.kept for layer in layers)


def _megatron(job: Job, layout: Layout, stage: int, kinds: list[int], by_kind: list[LayerBytes]) -> Trainer:
    shape, width, is_last = job.shape, job.width, stage == layout.pp - 1
    tokens, passes = _passes(job, job.settings.pass_tokens * layout.cp, layout.dp)
    tokens = math.ceil(tokens / layout.cp)
    kept, backward = _megatron_activations(job, [by_kind[kind] for kind in kinds], stream_bytes(job, layout))
    waiting = min(layout.pp - stage, passes) * kept * tokens

    # Autograd makes a weight's gradient whole, before it is added to the fp32 one. A CPU first converts it.
    embedding, converted = shape.embedding / layout.tp, 4 * (width < 4 and not job.layout.trainer_on_gpu)
    tied = width * embedding * (shape.architecture.tied and layout.pp == 1)
    moments = [{"activations": waiting + backward * tokens, "output layer": tied}]
    if stage == 0:
        moments.append({"activations": waiting - kept * tokens, "output layer": (width + converted) * embedding + tied})
    if is_last:
        logits = _targets(job, tokens) * shape.architecture.vocabulary / layout.tp
        # A chunk's logits, with their exponentials or their gradient, are still held while the next are made.
        chunk, following = min(logits, LOGITS_AT_ONCE), min(max(logits - LOGITS_AT_ONCE, 0), LOGITS_AT_ONCE)
        logit = 4 + width * (width < 4)
        forward = 8 * chunk + logit * following
        backward = (4 + width + converted) * embedding + logit * (chunk + following)
        states = 3 * width * shape.hidden * tokens
        moments.append({"activations": waiting + states, "output layer": max(forward, backward * bool(logits))})
    state = _megatron_state(job, layout, stage, kinds)
    if job.settings.optimizer_cpu_offload and job.layout.trainer_on_gpu and (stage == 0 or is_last):
        # Adam's moments visit the GPU one tensor at a time, and a rank's share may hold the whole embedding.
        moments.append({"Adam's update": 8 * min(embedding, state["gradients"] / 4 / (layout.dp * layout.cp))})
    return Trainer(state, max(moments, key=lambda parts: sum(parts.values())), tokens, False)


def _torch_state(job: Job) -> Parts:
    settings, shape, ranks, width = job.settings, job.shape, job.layout.ranks, job.width
    frozen = sum(count for tower, count in shape.towers.items() if settings.freezes(tower))
    trained = 0 if settings.lora_rank else shape.parameters - frozen
    share = 0 if settings.fsdp_cpu_offload and ranks > 1 and job.layout.trainer_on_gpu else 1 / ranks
    state = {
        "weights": share * shape.parameters * (4 if ranks > 1 else width),  # Under FSDP they are the master weights.
        "gradients": share * trained * 4 * (not settings.optimizer_in_backward),
        "optimizer": share * trained * (8 + 4 * (ranks == 1 and width < 4)),
    }
    return _with_other_models(job, state, share * shape.parameters * width)


def _torch(job: Job) -> Trainer:
    """Without a token budget, a GPU needs only one sequence's worth: the trainer fits its passes to what is free."""
    settings, shape, width, on_gpu = job.settings, job.shape, job.width, job.layout.trainer_on_gpu
    model, state, (by_kind, counted, kernels) = shape.architecture, _torch_state(job), torch_layers(job)
    adapts = on_gpu and not settings.max_tokens_per_gpu and kernels != "plain"
    budget = 0 if adapts else settings.pass_tokens
    if not (on_gpu or settings.optimizer_in_backward):
        budget = min(budget, CPU_PASS_TOKENS)
    tokens, passes = _passes(job, budget, job.layout.ranks)

    layers, stream = [by_kind[kind] for kind in shape.layers], width * shape.hidden
    kept, backward = sum(each.kept for each in layers), max(each.peak - each.kept for each in layers)
    if settings.recompute == "full" or (adapts and not settings.use_rollout_routing_replay):
        # Triton's layers hand on a residual and its update apart.
        kept, backward = len(layers) * stream * (1 + (kernels == "TritonKernels")), max(each.peak for each in layers)
    if settings.activation_offload and on_gpu:
        kept, backward = 0, max(each.peak for each in layers)

    most, values = TORCH_LOGITS.get(kernels, OTHER_LOGITS)
    all_logits, trained = _targets(job, tokens) * model.vocabulary, not settings.lora_rank
    logits = min(all_logits, most) * (4 * values + width * (width < 4 and values > 1))
    head = width * shape.embedding * trained
    summed = (4 * shape.embedding * trained if width < 4 else head) * (all_logits > most)
    layer, gathered, reduced = max(map(model.layer_parameters, shape.kinds)), 0.0, 0.0
    if job.layout.ranks > 1:
        outside = shape.parameters - sum(count * model.layer_parameters(kind) for kind, count in shape.counts)
        gathered = width * (outside + 2 * layer if settings.fsdp_reshard_after_forward else shape.parameters)
        reduced = trained * (width + 4)
    # An update's first pass makes the gradients while it frees the activations.
    unmade = state["gradients"] * (passes == 1)
    moments: list[Parts] = [
        {"activations": (kept + 3 * stream) * tokens - unmade, "output layer": logits + head + summed},
        {"activations": (kept + backward) * tokens + reduced * layer - unmade, "output layer": head * model.tied},
        {"output layer": head * (1 + model.tied) + (4 * outside if reduced else 0)},
    ]
    passing = max(moments, key=lambda parts: sum(parts.values()))
    return Trainer(state, passing | {"gathered layers": gathered}, tokens, counted)
