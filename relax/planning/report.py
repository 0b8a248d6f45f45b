"""A plan as text, and as JSON."""

import shlex
import textwrap
from typing import Any

from relax.planning.search import Proposal, Search
from relax.preflight.memory.choices import as_flags
from relax.preflight.memory.job import GIB
from relax.preflight.memory.stages import CLOSE, Stage
from relax.preflight.memory.trainer import host_bytes, trainer_memory
from relax.preflight.memory.verdict import all_stages, host_note

WIDTH = 120


def _stages(search: Search, proposal: Proposal) -> list[Stage]:
    return all_stages(proposal.job, trainer_memory(proposal.job), search.capacity)


def _duration(seconds: float) -> str:
    """Two digits are more than the estimate deserves."""
    return f"{float(f'{seconds:.2g}'):,g} s"


def assumptions(search: Search, found: list[Proposal]) -> list[str]:
    job, clock, settings = search.job, search.clock, search.job.settings
    limits = f"prompts of up to {job.prompt:,} tokens" + f" and responses of up to {job.response:,}" * bool(
        job.response
    )
    counted = all(trainer_memory(each.job).counted for each in found)
    flops, memory, network = clock.hardware
    return [
        f"Memory is for {limits}, on GPUs with {search.capacity / GIB:.1f} GiB. Activations are "
        + (
            "counted by running each kind of layer on the CPU." if counted else "a rough guess from the layers' widths."
        ),
        f"Time is for {settings.samples_per_step:,} samples a step, of {clock.prompt:,.0f} + {clock.response:,.0f} "
        f"tokens on average (--mean-response-len), on nodes of {job.layout.gpus_per_node} GPUs (--gpus-per-node). Each "
        f"sustains {flops / 1e12:g} TFLOP/s (--gpu-tflops), {memory / 1e12:g} TB/s from its memory "
        f"(--gpu-bandwidth-tb), and {network / 1e9:g} GB/s to other nodes (--network-gb). Rewards, tools, evaluation "
        "and checkpoints are left out.",
        "No figure has been compared with a run on a GPU. Use the times to rank the layouts, and not as a forecast.",
    ]


def _time(proposal: Proposal) -> str:
    time, layout = proposal.time, proposal.job.layout
    if not layout.engines:
        return "all of it training"
    text = f"rollout {_duration(time.rollout)}, training {_duration(time.training)}, weight sync {_duration(time.sync)}"
    if time.overlapped:
        return f"{text}; rollout and training overlap"
    if not layout.colocate:
        return f"{text}; with --max-staleness 1, about {_duration(time._replace(overlapped=True).total)} a step"
    return text


def as_text(search: Search, found: list[Proposal]) -> str:
    lines = []
    for number, proposal in enumerate(found, 1):
        lines += [f"{number}. About {_duration(proposal.time.total)} a step: {proposal.job.layout}"]
        lines += [f"   Flags   {as_flags(proposal.changes)}", f"   Time    {_time(proposal)}"]
        for stage in _stages(search, proposal):
            lines.append(f"   Memory  {stage}" + ", which is close to its limit" * (not stage.fits(CLOSE)))
        lines += [*(f"   Memory  {note}" for note in host_note(proposal.job)), ""]
    return "\n".join(
        lines + [textwrap.fill(each, WIDTH, break_on_hyphens=False) for each in assumptions(search, found)]
    )


def as_json(search: Search, found: list[Proposal]) -> dict[str, Any]:
    def one(proposal: Proposal) -> dict[str, Any]:
        time = proposal.time
        return {
            "flags": shlex.split(as_flags(proposal.changes)),
            "placement": str(proposal.job.layout),
            "seconds": {"step": time.total, "rollout": time.rollout, "training": time.training, "sync": time.sync},
            "host_bytes": round(host_bytes(proposal.job)),
            "memory": [
                {"stage": stage.name, "bytes": round(stage.total), "limit": round(stage.limit)}
                | {"parts": {name: round(size) for name, size in stage.parts.items() if size}}
                for stage in _stages(search, proposal)
            ],
        }

    return {"layouts": list(map(one, found)), "assumptions": assumptions(search, found)}
