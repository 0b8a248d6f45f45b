"""Tells whose code a traceback ends in."""

import re

_FRAMEWORKS = (
    "relax|verl|slime|miles|openrlhf|nemo_rl|areal|realhf|roll|skyrl|skyrl_train|prime_rl|rllm|rlinf|trl|swift|recipe|"
    "trinity|siirl|agentlightning|torchtitan|tinker_cookbook|llamafactory"
)
_LIBRARIES = (
    "torch|ray|vllm|vllm_ascend|sglang|megatron|deepspeed|transformers|transformer_engine|accelerate|peft|mbridge|"
    "triton|flashinfer|flash_attn|tensordict|hydra|omegaconf|mindspeed|liger_kernel|apex|torch_npu|unsloth"
)
# A checkout holds the user's files too, so only the folders of a package count: /verl/workers/, and not /verl/mine/.
_PACKAGE_FOLDERS = (
    "trainer|train|training|workers?|utils?|models?|backends|ray|rollout|single_controller|experimental|third_party|"
    "algorithms|engine|distributed|pipeline|cli|core|system|api|impl|infra|datasets?|dapo|runtime|router|"
    "checkpoint|checkpoint_engine|data|config|orchestrator|inference|extras|launcher|scheduler|controller|common"
)
_FRAMEWORK = re.compile(
    rf"""-packages/(?:{_FRAMEWORKS})/|/(?:slime|miles)/train(?:_async)?\.py|/open_instruct/\w+\.py
    |[/"](?:{_FRAMEWORKS})/(?:(?:{_PACKAGE_FOLDERS})/|protocol)""",
    re.VERBOSE,
)
_LIBRARY = re.compile(rf'[/"](?:{_LIBRARIES})/')
# Such as json, numpy or requests. Whoever called them is to blame.
_HELPER = re.compile(r'-packages/|/lib/python3[\d.]*/|File "<')
_REWARD = re.compile(r"/(?:reward_score|rm_hub)/(?!__init__)")


def owner(frames: list[str]) -> str:
    """`framework` is an RL system, `library` is what one runs on, and `user` is all else."""
    owners = [found for frame in frames if (found := _owner_of(frame))]
    callers = [found for found in owners if found != "library"]
    if callers[-1:] == ["user"] and "framework" in callers:
        return "user"  # A framework called the user's reward or hook, which misused a library.
    return owners[-1] if owners else "library" if frames else "user"


def _owner_of(frame: str) -> str | None:
    file = frame.partition('", line')[0].replace("/tmp/ray/", "/")
    if _REWARD.search(file):  # People write their rewards into these folders of a checkout.
        return "user"
    if _FRAMEWORK.search(file):
        return "framework"
    if _LIBRARY.search(file):
        return "library"
    return None if _HELPER.search(file) else "user"
