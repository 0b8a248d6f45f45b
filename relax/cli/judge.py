"""`relax judge`."""

import asyncio
import json
import logging
from pathlib import Path

from pydantic_core import to_json

from relax.backends.reward_models import LocalRewardModels, check_reward_models
from relax.config.data import DataSettings
from relax.config.flags import Parser, parse_settings
from relax.config.rewards import RewardSettings
from relax.config.settings import Settings
from relax.data.cells import ABSENT, find
from relax.data.judged import TOP_SCORE, Judged, read_judged
from relax.data.records import fold
from relax.errors import RelaxError, UsageError
from relax.preflight.environment import local_gpus
from relax.progress import progress
from relax.rewards.judge.audit import report, verdicts_on
from relax.rewards.results import Fault
from relax.rewards.served import make_judge

logger = logging.getLogger(__name__)

ROWS_PER_CALL = 128
Verdicts = list[list[float | Fault]]


class JudgeCommandSettings(DataSettings, RewardSettings):
    """Engine"""

    trust_remote_code: bool = False
    """Run the Python code that the judge's repository ships."""


def judge(argv: list[str]) -> int:
    parser = Parser(
        "relax judge",
        "Has a judge score a file, and prints one JSON object. Rows whose verdict is known (correct, a score from 0 to "
        "5, or chosen and rejected) give its agreement and biases. Null scores are filled in, in a copy of the file.",
        "relax judge labelled.jsonl --genrm-model-path Qwen/Qwen3-4B\n"
        "relax judge reward_training_data.json --genrm-model-path Qwen/Qwen3-4B --out scored.json",
        usage="%(prog)s FILE [FLAGS]",
    )
    parser.add_argument("file", metavar="FILE", help="Rows with a prompt and a response, or with chosen and rejected.")
    parser.add_argument(
        "--out", type=Path, help="A new JSON file for the rows with their scores. Default: beside FILE."
    )
    given, arguments = parse_settings(argv, parser, JudgeCommandSettings)
    settings = Settings(**{name: getattr(given, name) for name in given.model_fields_set})
    if not settings.genrm_model_path:
        raise UsageError("name the judge with --genrm-model-path.")
    rows = read_judged(arguments.file, settings)
    template = _choose_template(rows, settings, arguments.file)
    unlabelled = len(rows[0].responses) == 1 and any(row.truth is None for row in rows)
    out = arguments.out or (Path(arguments.file).with_suffix(".scored.json") if unlabelled else None)
    if out and (out.exists() or not out.parent.is_dir()):
        raise UsageError(f"{out} exists already, or its folder does not. Choose another with --out.")
    verdicts = asyncio.run(_verdicts(rows, settings, template))
    result = report(rows, verdicts, template)
    if fault := next((score for each in verdicts for score in each if isinstance(score, Fault)), None):
        logger.warning("The first fault: the judge %s. %s", fault.reason, fault.detail)
    if out:
        result |= _write_scores(rows, verdicts, out)
    print(json.dumps(result))
    return int(bool(result.get("still_null")) or result["unreadable_share"] + result["failed_share"] == 1)


def _choose_template(rows: list[Judged], settings: Settings, file: str) -> str:
    pairs, template = len(rows[0].responses) == 2, settings.genrm_template
    if "genrm_template" not in settings.model_fields_set:
        scored = find(rows[0].record, ("score",)) is not ABSENT
        return "pairwise" if pairs else "rubric" if scored or any(row.reference is None for row in rows) else template
    if template == "pairwise" and not pairs:
        raise UsageError(f"{file}: the pairwise template needs rows with chosen and rejected.")
    if template == "reference" and (bare := next((row for row in rows if row.reference is None), None)):
        raise UsageError(
            f"{file}, {bare.place}: the reference template needs a label. Name its column with --label-key."
        )
    return template


async def _verdicts(rows: list[Judged], settings: Settings, template: str) -> Verdicts:
    check_reward_models(settings)
    verdicts: Verdicts = []
    gpus = min(local_gpus(), settings.genrm_num_gpus_per_engine)
    models = LocalRewardModels(settings, {} if settings.genrm_url else {"genrm": gpus})
    try:
        models.load()
        judging = make_judge(settings, models.call)
        with progress("Rows judged", len(rows)) as reached:
            for start in range(0, len(rows), ROWS_PER_CALL):
                verdicts += await verdicts_on(judging, rows[start : start + ROWS_PER_CALL], template)
                reached(len(verdicts))
    finally:
        await models.close()
    return verdicts


def _write_scores(rows: list[Judged], verdicts: Verdicts, out: Path) -> dict[str, object]:
    """Writes the rows with missing scores filled in. Existing scores are kept, and failed verdicts stay null."""
    records, filled, still_null = [], 0, 0
    for row, (score, *others) in zip(rows, verdicts, strict=True):
        records.append(dict(row.record))
        if row.truth is None and not others:
            column = next((name for name in row.record if fold(name) == "score"), "score")
            records[-1][column] = None if isinstance(score, Fault) else round(score * TOP_SCORE, 2)
            filled, still_null = filled + (not isinstance(score, Fault)), still_null + isinstance(score, Fault)
    try:
        out.write_bytes(to_json(records, indent=2, bytes_mode="base64", inf_nan_mode="null") + b"\n")
    except OSError as error:
        raise RelaxError(f"cannot write {out}: {error.strerror}.") from None
    return {"out": str(out), "filled": filled, "still_null": still_null}
