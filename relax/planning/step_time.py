"""A rough time for one step, from its arithmetic, its memory traffic and what it sends between GPUs.

Nothing is taken to overlap. None of the rates has been measured, so the times rank layouts and do not predict a run.
"""

import math
from typing import NamedTuple

from relax.backends import sizes
from relax.backends.megatron.layout import Layout
from relax.preflight.memory.job import Job
from relax.preflight.memory.stages import policy_engine

# Bytes a second that one GPU sends: to another of its node, and to the host.
NODE_BANDWIDTH, HOST_BANDWIDTH = 200e9, 20e9
# Seconds for one small collective within a node and between nodes, and for launching one layer's kernels.
NODE_LATENCY, NETWORK_LATENCY = 10e-6, 40e-6
DECODE_LAUNCH, TRAIN_LAUNCH = 40e-6, 500e-6


class Hardware(NamedTuple):
    """What one GPU sustains. The defaults are for an H100 with 400 Gb/s of network."""

    flops: float = 450e12
    memory_bandwidth: float = 2.5e12
    network_bandwidth: float = 40e9


class StepTime(NamedTuple):
    """Seconds."""

    rollout: float
    training: float
    sync: float
    overlapped: bool

    @property
    def total(self) -> float:
        return (max if self.overlapped else sum)((self.rollout, self.training)) + self.sync


class Clock:
    """For the layouts of one job. `prompt` and `response` are mean lengths."""

    def __init__(self, job: Job, hardware: Hardware, prompt: float, response: float) -> None:
        self.hardware, self.prompt, self.response = hardware, prompt, response
        shape, self._length = job.shape, max(prompt + response, 1)
        self._node, self._model, self._layers = job.layout.gpus_per_node, shape.architecture, len(shape.layers)
        self._flops = sizes.forward_flops(shape.config, self._length, self._length**2 / 2, response or prompt)
        self._routed = sum(count * self._model.routed_parameters(layer) for layer, count in shape.counts)
        self._dense = shape.parameters - self._routed
        self._experts, self._expert_layers = self._model.experts, sum(self._model.has_experts)
        self._cached = sum(count * layer.mixer.cached_values for layer, count in shape.counts)

    def _sent(self, size: float, ranks: int, span: int | None = None) -> float:
        """For each of `ranks` to gather or scatter `size` bytes. They lie within `span` neighbouring GPUs."""
        bandwidth = NODE_BANDWIDTH if (span or ranks) <= self._node else self.hardware.network_bandwidth
        return size * (ranks - 1) / ranks / bandwidth

    def rollout(self, job: Job, capacity: float) -> float:
        """An engine decodes as many responses at once as its cache holds, and the longest runs to the limit."""
        settings, gpus, hardware = job.settings, job.layout.gpus_per_engine, self.hardware
        engine, samples = policy_engine(job, capacity), settings.samples_per_step / job.layout.engines
        room = (engine.pool - engine.weights) / max(engine.token * self._length, 1)
        most = settings.engine_max_running_samples if settings.rollout_backend == "torch" else samples
        steps = max(job.response, samples * self.response / max(min(room, most), 1))
        batch = samples * self.response / steps
        idle = (1 - self._experts.top_k / self._experts.count) ** max(batch, 1) if self._experts else 0
        weights = engine.weights - idle * job.width * self._routed / gpus
        cache = samples * self.response * (self.prompt + self.response / 2) * engine.token
        latency = 0 if gpus == 1 else NODE_LATENCY if gpus <= self._node else NETWORK_LATENCY
        reduced = 4 * self._layers * samples * self._length * self._model.hidden * job.width
        return (
            steps * (weights / hardware.memory_bandwidth + self._layers * (DECODE_LAUNCH + 2 * latency))
            + cache / hardware.memory_bandwidth
            + samples * self._flops / gpus / hardware.flops
            + self._sent(reduced, gpus)
        )

    def _forward(self, job: Job, layout: Layout, tokens: float) -> float:
        """One pass through all the layers, of `tokens` on each context-parallel rank."""
        stream, experts = tokens * self._model.hidden * job.width, self._experts
        weights = job.width * (self._dense / layout.tp + self._routed / (layout.ep * layout.etp))
        seconds = tokens / self._length * self._flops / layout.tp / self.hardware.flops
        seconds += weights / self.hardware.memory_bandwidth + self._layers * TRAIN_LAUNCH
        seconds += self._sent(2 * stream * (2 * self._layers - self._expert_layers), layout.tp)
        keys = tokens * layout.cp * self._cached * job.width / layout.tp
        seconds += self._sent(keys, layout.cp, layout.cp * layout.tp)
        if experts:
            routed = 2 * self._expert_layers * experts.top_k * stream / layout.tp
            seconds += self._sent(routed, layout.ep, layout.ep * layout.etp)
            seconds += self._sent(routed * layout.etp, layout.etp)
        if job.settings.train_backend == "torch":  # FSDP gathers the weights for each pass.
            seconds += self._sent(weights, layout.world)
        return seconds

    def training(self, job: Job, layout: Layout) -> float:
        """Reads the layout from `layout`, and only the other settings from the job."""
        settings, critics = job.settings, job.settings.algorithm_spec.use_critic
        tokens = math.ceil(settings.samples_per_update / layout.dp) * self._length / layout.cp
        # A pass holds whole sequences.
        sequences = max(settings.pass_tokens * layout.cp // self._length, 1)
        passes = math.ceil(tokens * layout.cp / self._length / min(sequences, settings.samples_per_pass or sequences))
        longest_stage = max(layout.stages(self._layers) or [self._layers]) / self._layers
        forward = (passes + layout.pp - 1) * longest_stage * self._forward(job, layout, tokens / passes)

        updates = settings.updates_per_step
        trained = settings.ppo_epochs * (1 + critics) * updates
        scored = (settings.needs_reference + critics) * updates + (updates - 1)
        seconds = forward * (trained * (3 + (settings.recompute == "full")) + scored)
        if settings.lora_rank:
            return seconds
        dense = self._dense / (layout.tp * layout.pp), layout.dp * layout.cp
        experts = self._routed / (layout.ep * layout.etp * layout.pp), layout.expert_dp
        for count, ranks in (dense, experts) if self._experts else (dense,):
            # Gradients are scattered in fp32, and weights gathered. Offloaded moments go to the GPU and back.
            seconds += trained * self._sent((4 + job.width) * count, ranks, layout.world // layout.pp)
            offloads = settings.optimizer_cpu_offload or settings.fsdp_cpu_offload
            seconds += trained * offloads * 16 * count / ranks / HOST_BANDWIDTH
        return seconds

    def sync(self, job: Job) -> float:
        """The trainer's ranks join each tensor, and rank 0 sends it. On shared GPUs the trainer leaves and returns."""
        layout, parameters = job.layout, job.shape.parameters
        if not (layout.ranks and layout.engines):
            return 0.0
        seconds = self._sent(2 * job.width * parameters, layout.ranks) + self._sent(job.width * parameters, layout.gpus)
        state = job.width + (12 if not job.settings.lora_rank else 0)
        return seconds + layout.colocate * 2 * state * parameters / layout.ranks / HOST_BANDWIDTH
