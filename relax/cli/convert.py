"""`relax convert`."""

import logging
import re
from pathlib import Path

from relax.backends.export import is_adapter
from relax.backends.models import model_folder
from relax.checkpoint.export import find_weights, refuse_unwritable
from relax.checkpoint.store import MANIFEST
from relax.config.flags import Parser
from relax.errors import UsageError
from relax.progress import progress

logger = logging.getLogger(__name__)


def convert(argv: list[str]) -> int:
    parser = Parser(
        "relax convert",
        "Converts a model's weights to another format. The source's format is detected, and the result is read back "
        "and compared with it, bit for bit.",
        "relax convert Llama3.2-1B llama-hf\nrelax convert runs/mine mine-meta --to meta",
    )
    parser.add_argument("source", metavar="SOURCE", help="A folder, a file of weights, a run, or a Hugging Face name.")
    parser.add_argument("out", metavar="OUT", type=Path, help="A new or empty folder.")
    parser.add_argument("--to", choices=("hf", "meta", "torchtune", "dcp"), default="hf", help="Default: hf.")
    parser.add_argument("--model-config", type=Path, metavar="config.json", help="If the source has none beside it.")
    parser.add_argument("--max-shard-size", default="4GB", metavar="SIZE", help="Of a Hugging Face file. Default: 4GB.")
    arguments = parser.parse_args(argv)
    if not re.fullmatch(r"[1-9]\d*[KMGT]B", arguments.max_shard_size):
        parser.error("--max-shard-size takes a size such as 500MB or 4GB")
    refuse_unwritable(arguments.out)
    source = _resolve_source(arguments.source)

    with progress("Converting"):
        from relax.convert import formats

        model = formats.read(source, arguments.model_config)
        formats.convert(model, arguments.to, arguments.out, arguments.max_shard_size)
    kinds = formats.FORMATS[model.format], formats.FORMATS[arguments.to]
    logger.info("Converted %s (%s) to %s (%s).", source, kinds[0], arguments.out, kinds[1])
    logger.info("Read back, all %d tensors equal the source's.", len(model.weights))
    return 0


def _resolve_source(source: str) -> Path:
    path = Path(source).expanduser()
    if (path / MANIFEST).exists() or (path / "checkpoints").is_dir():
        if is_adapter(checkpoint := find_weights(path).folder):
            raise UsageError(f"{checkpoint} holds only a LoRA adapter. Merge it first, with `relax export`.")
        return checkpoint / "model"
    return path if path.exists() else model_folder(source)
