"""Tries a reward before a run depends on it."""

import re
from pathlib import Path

from relax.config.rewards import LABEL_REWARDS, MODEL_REWARDS
from relax.config.settings import Settings
from relax.config.urls import without_secrets
from relax.errors import UsageError
from relax.labels import accepted_answers
from relax.rewards.functions import Style, path_of
from relax.rewards.results import Fault
from relax.rewards.runner import RewardRunner, terms_of
from relax.sample import Prompt, Sample, SampleStatus

PREFLIGHT_SECONDS = 5.0


def check_reward(settings: Settings, prompt: Prompt) -> str:
    """Imports the reward and tries it on one made-up response. Returns a line that describes it.

    Raises UsageError only for what is sure to fail in the run as well.
    """
    if not (terms := terms_of(settings, prompt.metadata)):
        return f"none, and {settings.algorithm} needs none"
    for name in terms:
        if name in LABEL_REWARDS:
            try:
                accepted_answers(prompt.label)
            except ValueError:
                raise UsageError(
                    f"the {name} reward needs a label that is text, but the first row's is {prompt.label!r:.80}. "
                    "Name the column with --label-key."
                ) from None
    answer = prompt.label if isinstance(prompt.label, str) else "42"
    sample = Sample(
        prompt=prompt.prompt,
        label=prompt.label,
        metadata=prompt.metadata,
        tokens=prompt.tokens + prompt.tokens[-1:],
        response=answer,
        response_length=1,
        rollout_log_probs=[-1.0],
        weight_versions=[0],
        status=SampleStatus.COMPLETED,
        environment_reward=0.0 if settings.drivers else None,
    )
    quick = {"rm_workers": 1, "rm_retries": 0, "rm_timeout": min(settings.rm_timeout, PREFLIGHT_SECONDS)}
    with RewardRunner(settings.replace(**quick)) as runner:
        tried = {name: runner.try_out(name, sample) for name in terms if name not in MODEL_REWARDS}
    line = " + ".join(
        _describe(name, terms[name], tried[name][0] if name in tried else Style(), settings) for name in terms
    )
    if settings.eval_rm_type:
        line += f"; evaluation uses {settings.eval_rm_type}"
    for name, (_, outcome) in tried.items():
        if isinstance(outcome, Fault):
            # The run may well be healthy, and then its log should not hold the name of an exception.
            reason = re.sub(r"^raised \S*(Error|Exception)\b", "raised", outcome.reason)
            places = re.findall(r'File "(.+)", line (\d+)', outcome.detail)
            place = f" ({Path(places[-1][0]).name}, line {places[-1][1]})" if places else ""
            line += f"; note that on a made-up response, {path_of(name, settings)} {reason}{place}"
    return line


def _describe(name: str, weight: float, style: Style, settings: Settings) -> str:
    text = path_of(name, settings) if weight == 1 else f"{weight:g} x {path_of(name, settings)}"
    if name == "remote_rm":
        return f"{text} at {settings.public_rm_url}"
    if name == "reward_model":
        return f"{text} {settings.reward_model}"
    if name in MODEL_REWARDS:
        where = f" at {without_secrets(settings.genrm_url)}" if settings.genrm_url else ""
        template = settings.genrm_template if name == "genrm" else "reference"
        return f"{text} ({settings.genrm_model_path}{where}; {template} template; verdicts by {settings.genrm_verdict})"
    traits = ["async"] * style.concurrent + ["batched"] * style.batched
    traits += ["in this process, without --rm-timeout"] * (settings.in_process and name in settings.own_rewards)
    return f"{text} ({', '.join(traits)})" if traits else text
