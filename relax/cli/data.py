"""`relax data show`: prints a data source's rows as a run would understand them."""

import itertools
import logging
import sys

from pydantic import PositiveInt
from pydantic_core import to_json

from relax.backends.models import load_tokenizer
from relax.config.data import DataSettings
from relax.config.flags import Parser, parse_settings
from relax.config.section import Location
from relax.data.encoding import PromptEncoder
from relax.data.records import BadRow
from relax.data.rows import Rows
from relax.errors import UsageError

logger = logging.getLogger(__name__)

USAGE = "relax data show FILE [FLAGS]"
DESCRIPTION = (
    "Check a data file and print its rows as they are understood, one JSON object a line, with prompt, label "
    "and any metadata."
)
EXAMPLE = """\
relax data show train.csv --input-key question --label-key answer --limit 5
relax data show train.jsonl --hf-checkpoint HuggingFaceTB/SmolLM2-135M-Instruct --apply-chat-template"""


class ShowSettings(DataSettings):
    """Output"""

    limit: PositiveInt | None = None
    """Print only this many rows. All are still checked."""
    hf_checkpoint: Location = ""
    """Also print each prompt as this model sees it (model_input), and its length in tokens (prompt_tokens)."""
    trust_remote_code: bool = False
    """Run the Python code that the model's repository ships."""


def data(argv: list[str]) -> int:
    parser = Parser("relax data show", DESCRIPTION, EXAMPLE, usage=USAGE)
    parser.add_argument("file", metavar="FILE", nargs="?", help="a file, or a Hugging Face data set")
    if argv[:1] not in (["show"], ["-h"], ["--help"]):
        raise UsageError(f"the command is: {USAGE}")
    settings, arguments = parse_settings(argv[1:] if argv[0] == "show" else argv, parser, ShowSettings)
    if not (source := arguments.file or settings.prompt_data):
        raise UsageError(f"name the data: {USAGE}")
    rows = Rows(source, settings)
    tokenizer = load_tokenizer(settings.hf_checkpoint, settings.trust_remote_code) if settings.hf_checkpoint else None
    encoder = PromptEncoder(tokenizer, settings) if tokenizer is not None else None
    for index, row in enumerate(itertools.islice(rows, settings.limit)):
        shown = {"prompt": row.prompt, "label": row.label} | ({"metadata": row.metadata} if row.metadata else {})
        if tokenizer is not None and encoder:
            try:
                tokens = encoder.encode(row.prompt)
            except BadRow as problem:
                raise rows.error(index, str(problem)) from None
            shown |= {"model_input": tokenizer.decode(tokens), "prompt_tokens": len(tokens)}
            if settings.rollout_max_prompt_len:
                shown["over_long"] = len(tokens) > settings.rollout_max_prompt_len
        sys.stdout.buffer.write(to_json(shown, inf_nan_mode="null") + b"\n")
    if all(row.label is None for row in rows):
        logger.warning("No row has a label. Name the column with --label-key; there are: %s.", ", ".join(rows.columns))
    return 0
