"""Whether a parallel layout fits a model and a number of ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from relax.backends.megatron.architecture import Architecture
from relax.backends.megatron.blocks import Attention, DeltaNet
from relax.backends.megatron.families import for_megatron
from relax.backends.megatron.shape import check_shape
from relax.backends.models import deep_stack_levels
from relax.config.megatron import MegatronSettings
from relax.config.settings import Settings
from relax.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

__all__ = ["LOGITS_AT_ONCE", "Layout", "check_layout", "check_shape", "expert_tensor_ranks", "working_layouts"]

LOGITS_AT_ONCE = 1 << 26
"""The maximum number of logits that a rank holds at one time."""


def expert_tensor_ranks(settings: MegatronSettings, model: Architecture) -> int:
    if not model.experts:
        return settings.tensor_model_parallel_size
    # Megatron cannot split an expert that has biases.
    return settings.expert_tensor_parallel_size or 1 if model.experts.biased else settings.expert_tensor_ranks


@dataclass(frozen=True)
class Layout:
    world: int
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    first_stage: int | None = None
    last_stage: int | None = None

    @classmethod
    def of(cls, settings: MegatronSettings, model: Architecture, world_size: int) -> Layout:
        return cls(
            world_size,
            tp=settings.tensor_model_parallel_size,
            pp=settings.pipeline_model_parallel_size,
            cp=settings.context_parallel_size,
            ep=settings.expert_model_parallel_size,
            etp=expert_tensor_ranks(settings, model),
            first_stage=settings.decoder_first_pipeline_num_layers,
            last_stage=settings.decoder_last_pipeline_num_layers,
        )

    @property
    def dp(self) -> int:
        return self.world // (self.tp * self.pp * self.cp)

    @property
    def expert_dp(self) -> int:
        return self.world // (self.etp * self.ep * self.pp)

    def stages(self, layers: int) -> list[int] | None:
        """How many layers each pipeline stage has, or None if the layers cannot be divided among them."""
        first, last = ([count] if count else [] for count in (self.first_stage, self.last_stage))
        others, left = self.pp - len(first + last), layers - sum(first + last)
        if others == 0:
            return first + last if left == 0 else None
        return first + [left // others] * others + last if left > 0 and left % others == 0 else None

    def faults(self, model: Architecture, split_sizes: dict[str, int] | None = None) -> list[str]:
        tp, ep = f"--tensor-model-parallel-size {self.tp}", f"--expert-model-parallel-size {self.ep}"
        etp, ranks = f"--expert-tensor-parallel-size {self.etp}", f"the {self.world} trainer ranks (one a GPU)"
        divisions = [(tp, self.tp, what, size) for what, size in (split_sizes or _split_sizes(model)).items()]
        divisions += [(f"TP {self.tp} x PP {self.pp} x CP {self.cp}", self.tp * self.pp * self.cp, ranks, self.world)]
        if (delta_net := model.first(DeltaNet)) and self.cp > 1:
            heads = delta_net.split_sizes.items()
            divisions += [(f"TP {self.tp} x CP {self.cp}", self.tp * self.cp, what, size) for what, size in heads]
        if experts := model.experts:
            divisions += [
                (ep, self.ep, f"the {experts.count} experts", experts.count),
                (etp, self.etp, f"the experts' width of {experts.width}", experts.width),
                (
                    f"expert TP {self.etp} x EP {self.ep} x PP {self.pp}",
                    self.etp * self.ep * self.pp,
                    ranks,
                    self.world,
                ),
            ]
        faults = [f"{name} does not divide {what}" for name, size, what, total in divisions if total % size]
        if (attention := model.first(Attention)) and (fault := attention.key_value_fault(self.tp)):
            faults.append(f"{tp} {fault}")
        if experts and experts.biased and self.etp > 1:
            faults.append(f"{etp} cannot split experts that have biases")
        if self.ep > 1 and not model.experts:
            faults.append(f"{ep} needs a model with experts")
        if self.stages(len(model.layers)) is None:
            ends = " and ".join(
                f"{count} in the {end} stage"
                for end, count in (("first", self.first_stage), ("last", self.last_stage))
                if count
            )
            faults.append(
                f"--pipeline-model-parallel-size {self.pp} does not divide the {len(model.layers)} layers"
                + (f", with {ends}" if ends else "")
            )
        return faults

    def flags(self, model: Architecture) -> str:
        sizes = {
            "tensor-model-parallel-size": self.tp,
            "pipeline-model-parallel-size": self.pp,
            "context-parallel-size": self.cp,
            "expert-model-parallel-size": self.ep,
            "expert-tensor-parallel-size": self.etp if model.experts else None,
            "decoder-first-pipeline-num-layers": self.first_stage,
            "decoder-last-pipeline-num-layers": self.last_stage,
        }
        return " ".join(f"--{name} {size}" for name, size in sizes.items() if size)


def _split_sizes(model: Architecture) -> dict[str, int]:
    return {what: size for layer in model.kinds for block in layer for what, size in block.split_sizes.items()}


def check_layout(settings: Settings, hf_config: PreTrainedConfig, world_size: int) -> str:
    """Describes the layout in one line, or refuses it and offers the nearest ones that would work."""
    model = for_megatron(hf_config)
    layout = Layout.of(settings, model, world_size)
    if faults := layout.faults(model):
        offers = "\n".join(f"  {other.flags(model)}" for other in _nearest(layout, model))
        raise UsageError(f"The parallel layout does not fit: {'; '.join(faults)}. These would work:\n{offers}")
    levels, first = deep_stack_levels(hf_config) * settings.may_have_media, (layout.stages(len(model.layers)) or [0])[0]
    if layout.pp > 1 and first < levels:
        raise UsageError(
            f"the vision tower feeds the model's first {levels} layers, but the first pipeline stage has {first}. "
            f"Pass --decoder-first-pipeline-num-layers {levels} or more, or use fewer stages."
        )
    line = f"{world_size} {'rank' if world_size == 1 else 'ranks'}: "
    line += f"TP {layout.tp} x PP {layout.pp} x CP {layout.cp} x DP {layout.dp}"
    if layout.tp > 1 and (settings.sequence_parallel or model.experts):
        line += ", sequence parallel"
    if layout.pp > 1:
        line += f"; stages of {', '.join(map(str, layout.stages(len(model.layers)) or []))} layers"
    if model.experts:
        line += f"; experts at TP {layout.etp} x EP {layout.ep} x DP {layout.expert_dp}"
    return line


def working_layouts(
    wanted: Layout, model: Architecture, expert_tensor_sizes: list[int] | None = None
) -> Iterator[Layout]:
    """Those on `wanted`'s ranks. If it has an uneven stage, so have they: no flag can take that back."""
    divisors = [size for size in range(1, wanted.world + 1) if wanted.world % size == 0]
    split_sizes, experts = _split_sizes(model), model.experts
    for pp in divisors:
        if not (staged := _with_stages(wanted, pp, len(model.layers))):
            continue
        tiles = [(a, b) for a, b in itertools.product(divisors, repeat=2) if wanted.world % (a * b * pp) == 0]
        of_experts = [
            (ep, etp)
            for ep, etp in tiles
            if experts and experts.count % ep == 0 and etp in (expert_tensor_sizes or divisors)
        ]
        for tp, cp in (tile for tile in tiles if not any(size % tile[0] for size in split_sizes.values())):
            for ep, etp in of_experts if experts else [(1, tp)]:
                if not (layout := replace(staged, tp=tp, cp=cp, ep=ep, etp=etp)).faults(model, split_sizes):
                    yield layout


def _with_stages(wanted: Layout, pp: int, layers: int) -> Layout | None:
    """A shorter last stage, which also has the output layer, takes up the remainder."""
    if pp == 1 and (wanted.first_stage or wanted.last_stage):
        return None
    shorter = range(math.ceil(layers / pp), 0, -1) if pp > 1 else ()
    choices = (replace(wanted, pp=pp, last_stage=last) for last in (wanted.last_stage, *shorter))
    return next((layout for layout in choices if layout.stages(layers)), None)


def _nearest(wanted: Layout, model: Architecture, count: int = 3) -> list[Layout]:
    def distance(layout: Layout) -> float:
        names = ("tp", "pp", "cp", "ep", "etp") if model.experts else ("tp", "pp", "cp")
        ratios = [getattr(layout, name) / getattr(wanted, name) for name in names]
        return sum(abs(math.log2(ratio)) + (ratio != 1) for ratio in ratios)

    return sorted(working_layouts(Layout(wanted.world), model), key=distance)[:count]
