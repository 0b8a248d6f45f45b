"""`relax rlhf`: a reward model, an SFT actor, and then RL, each a run of its own under one directory."""

import logging
import re
from pathlib import Path
from typing import Any

import yaml

from relax.backends.models import load_tokenizer
from relax.cli.training import run_and_report
from relax.config.flags import Parser, parse_settings
from relax.config.merging import Entries
from relax.config.pipeline import ALGORITHMS, Pipeline, read_pipeline
from relax.config.settings import Settings
from relax.errors import RelaxError, UsageError
from relax.preflight.checks import preflight
from relax.training.plan import format_report

logger = logging.getLogger(__name__)


def _parser() -> Parser:
    return Parser(
        "relax rlhf",
        "Trains a reward model, then the actor by SFT, then the actor by RL against that reward model. The flags of "
        "relax train apply to every stage that is run. The same --run-dir again resumes.",
        "relax rlhf configs/rlhf/config.yaml --run-dir runs/rlhf\n"
        "relax rlhf configs/rlhf/config.yaml --run-dir runs/rlhf --stage rl --num-rollout 40",
        usage="%(prog)s CONFIG.yaml --run-dir DIR [--stage STAGE] [FLAGS]",
    )


def rlhf(argv: list[str]) -> int:
    parser = _parser()
    parser.add_argument("file", metavar="CONFIG.yaml", type=Path, help="Ours, or ChatLLaMA's config.yaml.")
    parser.add_argument("--stage", type=str.lower, choices=("all", *ALGORITHMS), default="all", help="Default: all.")
    parser.add_argument("--run-dir", type=Path, help="Holds each stage's run, and the model that it gave.")
    parser.add_argument("--check", action="store_true", help="Check the stages, and start nothing.")
    parser.add_argument("--print-config", action="store_true", help="Print the file in our form, and start nothing.")
    options, flags = parser.parse_known_args(argv)
    pipeline = read_pipeline(options.file)
    if pipeline.left_out:
        logger.warning(
            "These have no equivalent, and are left out:\n%s", "\n".join(f"  {x}" for x in pipeline.left_out)
        )
    wanted = list(pipeline.stages) if options.stage == "all" else [options.stage]
    if wanted[0] not in pipeline.stages:
        raise UsageError(f"{options.file} has no settings for the stage {wanted[0]}.")
    if not (options.run_dir or options.check or options.print_config):
        parser.error("--run-dir is needed")
    stages = _Stages(pipeline, flags, (options.run_dir or Path("runs/rlhf")).expanduser().absolute())
    for stage in wanted:  # A bad flag or setting is reported before anything that is missing.
        stages.user_settings(stage)
    if options.print_config:
        plain = {stage: {name: value for name, (value, _) in pipeline.stages[stage].items()} for stage in wanted}
        print(yaml.safe_dump(plain, sort_keys=False), end="")
        return 0
    for stage in wanted:  # Check every stage first, so that the last does not fail on its settings hours later.
        stages.check(stage, wanted, show=options.check)
    for stage in [] if options.check else wanted:
        logger.info("Stage %s", stage)
        print(f"{stage} model: {run_and_report(stages.settings(stage))}", flush=True)
    return 0


class _Stages:
    def __init__(self, pipeline: Pipeline, flags: list[str], root: Path) -> None:
        self._pipeline, self._flags, self._root = pipeline, flags, root

    def user_settings(self, stage: str, **more: Any) -> Settings:
        entries: Entries = self._pipeline.stages[stage]
        base = {"algorithm": ALGORITHMS[stage]} | more
        return parse_settings(self._flags, _parser(), Settings, base=base, entries=entries)[0]

    def _model_of(self, stage: str) -> str | None:
        """The path of the model that the stage exported at its latest step, if any."""
        found = (re.fullmatch(rf"{stage}-model-(\d+)", path.name) for path in self._root.glob("*"))
        latest = max(filter(None, found), key=lambda name: int(name[1]), default=None)
        return latest and str(self._root / latest[0])

    def settings(self, stage: str, earlier_pending: bool = False) -> Settings:
        """With `earlier_pending`, the earlier stages have not run yet, so their initial models are used instead."""
        scorer = self._model_of("reward") if stage == "rl" and not earlier_pending else None
        s = self.user_settings(stage, **({"reward_model": scorer} if scorer else {}))
        overrides: dict[str, Any] = {
            "run_dir": str(self._root / stage),
            "save_hf": str(self._root / f"{stage}-model-{{rollout_id}}"),
        }
        if stage == "rl" and not earlier_pending:
            overrides["hf_checkpoint"] = self._model_of("actor") or s.hf_checkpoint
        if s.algorithm_spec.use_critic and s.reward_model and not s.critic_load:
            actor, reward = (load_tokenizer(name, s.trust_remote_code) for name in (s.hf_checkpoint, s.reward_model))
            overrides["critic_load"] = s.reward_model if actor.get_vocab() == reward.get_vocab() else None
        if earlier_pending and not s.reward_terms():
            overrides |= {"rm_type": "format"}
        roles = {"actor"} if stage != "rl" else s.resource.keys() - ({"reward_model"} if earlier_pending else set())
        overrides["resource"] = {role: size for role, size in s.resource.items() if role in roles}
        return s.replace(**overrides)

    def check(self, stage: str, wanted: list[str], show: bool) -> None:
        early = stage == "rl" and len(wanted) > 1
        try:
            if stage == "rl":
                for earlier in self._pipeline.stages.keys() - set(wanted):
                    if not self._model_of(earlier) and not (
                        earlier == "reward" and self.user_settings(stage).reward_terms()
                    ):
                        raise UsageError(f"{self._root} holds no model of the stage {earlier}. Run that stage first.")
            settings = self.settings(stage, earlier_pending=early and "reward" in wanted)
            report = preflight(settings).report
        except RelaxError as error:
            raise type(error)(f"in the stage {stage}: {error}") from None
        if show:
            stand_in = "reward" in wanted and early and not self.user_settings(stage).reward_terms()
            lines = [
                (name, "the stage reward's model" if name == "Reward" and stand_in else text) for name, text in report
            ]
            print(f"Stage {stage}\n{format_report(lines)}\n")
