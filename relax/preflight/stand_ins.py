"""What takes the place of a model and data that are on another machine. A real run never gets any of it."""

import functools
import json
import os
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from relax.backends import models
from relax.config.settings import Settings
from relax.config.sources import paths_of
from relax.data.clip_writer import as_mp3, as_mp4
from relax.data.prompts import PromptSet
from relax.data.references import reference
from relax.data.sources import FILE_SUFFIXES
from relax.errors import UsageError
from relax.media import PLACEHOLDERS, Audio, Video
from relax.preflight.byte_tokenizer import byte_tokenizer
from relax.preflight.script import shipped_shapes
from relax.preflight.stated_shape import stated_config
from relax.training.task import Task

ROWS = 64
MADE_UP = "made-up rows"


@dataclass(frozen=True)
class StandInTask(Task):
    absent_data: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()
    """One sentence for each thing that was stood in for."""
    model_folder: Path | None = None
    """The model's own tokenizer is from here. Its processor is too, if that is there."""

    @property
    def processor_folder(self) -> Path | None:
        folder = self.model_folder
        return folder if folder and any(folder.glob("*processor_config.json")) else None

    def _prompts(self, source: str | list[str], settings: Settings, held_out: bool, name: str) -> PromptSet:
        if present := [path for path in paths_of(source) if path not in self.absent_data]:
            return super()._prompts(present, settings, held_out, name)
        self.processor  # noqa: B018 (it refuses media that the model cannot take, before any is made up)
        with tempfile.NamedTemporaryFile("w", prefix="stand-in-", suffix=".jsonl") as file:
            file.writelines(json.dumps(_made_up_row(number, settings)) + "\n" for number in range(ROWS))
            file.flush()
            prompts = super()._prompts(file.name, settings, held_out, name)
        prompts.source, prompts.files = ", ".join(paths_of(source)), MADE_UP
        return prompts


def _made_up_row(number: int, settings: Settings) -> dict[str, Any]:
    first, second = divmod(number, 8)
    responses = {"demonstrations": {"completion": "Hm."}, "pairs": {"chosen": str(first + second), "rejected": "Hm."}}
    lists: dict[str, Any] = {settings.tool_key: None} if settings.tool_key else {}
    lists |= {column: [_made_up_file(number % 4, kind)] for kind, column in settings.multimodal_keys.items()}
    labels = {"code": {"tests": f"assert add({first}, {second}) == {first + second}"}, "choice": "ABCD"[number % 4]}
    label = next((labels[name] for name in settings.reward_terms() if name in labels), str(first + second))
    marks = "".join(PLACEHOLDERS[kind] for kind in settings.multimodal_keys)
    return (
        responses.get(settings.algorithm_spec.schemas[0], {})
        | lists
        | {
            settings.input_key: f"{marks}What is {first} + {second}?",
            settings.label_key or "label": label,
            settings.metadata_key or "metadata": {"stand_in": True},
        }
    )


@functools.cache
def _made_up_file(number: int, kind: str) -> str:
    """Noise: a picture, or a second of video or audio."""
    from PIL import Image

    random = np.random.default_rng(number)
    frames = random.integers(256, size=(4, 2, 3, 3), dtype=np.uint8).repeat(32, 1).repeat(32, 2)
    if kind == "image":
        return reference(Image.fromarray(frames[0]), kind)
    sound = Audio(random.uniform(-0.2, 0.2, 16_000).astype(np.float32), 16_000)
    return reference(as_mp4(Video(frames, 0.25, sound)) if kind == "video" else as_mp3(sound), kind)


def model_is_elsewhere(settings: Settings, typed: Collection[str]) -> bool:
    """Whether the model is missing from a folder which the user had no part in naming."""
    model = Path(settings.hf_checkpoint)
    said_where = settings.hf_checkpoint in typed or any(map(os.environ.get, ("MODEL_DIR", "EXP_DIR")))
    return not said_where and model.is_absolute() and not os.path.lexists(model)


def shipped_config(settings: Settings, shapes: Path | None) -> Path | None:
    """The file with the model's name, in a script's MODEL_CONFIG_DIR or in ours."""
    files = shipped_shapes() | (shipped_shapes(shapes) if shapes else {})
    return files.get(Path(settings.hf_checkpoint).name.lower())


def _is_elsewhere(source: str, typed: Collection[str], model: Path) -> bool:
    """A path that was just typed, or whose folder is here, is more likely a slip. A data set's name is looked up."""
    path = Path(source).expanduser()
    beside_an_absent_model = path.parent == model.parent and not (os.path.lexists(model) or os.path.lexists(path))
    is_path = path.is_absolute() or path.suffix.lower() in FILE_SUFFIXES
    return is_path and source not in typed and (beside_an_absent_model or not os.path.lexists(path.parent))


def _tokenizer(settings: Settings, config_file: Path | None, config: Any) -> tuple[Any, set[int], Path | str]:
    """The real one if it can be had, with its stop tokens and its folder. Otherwise a stand-in, and the reason."""
    beside = config_file and (config_file.parent / "tokenizer_config.json").exists()
    name = str(config_file.parent) if config_file and beside else settings.hf_checkpoint
    reason = "no --hf-checkpoint is given."
    if name:
        try:
            tokenizer = models.load_tokenizer(name, settings.trust_remote_code)
            return tokenizer, models.stop_token_ids(name, tokenizer), models.model_folder(name, weights=False)
        except UsageError as error:
            if os.path.isfile(Path(name).expanduser() / "tokenizer_config.json"):  # noqa: PTH113
                raise  # It is here, and broken.
            reason = str(error)
    tokenizer = byte_tokenizer(config)
    return tokenizer, {tokenizer.eos_token_id}, reason


def stand_in_task(settings: Settings, config_file: Path | None, typed: Collection[str]) -> StandInTask:
    """Without a `config_file`, the shape flags describe the model. `typed`: the words that the user typed."""
    if not config_file:
        config = stated_config(settings)
        notes = [
            f"The shape flags, for the model's config. They fit {config.model_type}, whose defaults fill the gaps."
        ]
    elif not os.path.isfile(config_file):  # noqa: PTH113 (Path's version raises if a folder may not be entered)
        raise UsageError(f"--model-config {config_file} is not a file. It takes a model's config.json.")
    else:
        config = models.load_config(str(config_file), settings.trust_remote_code)
        models.refuse_unless_causal(config, str(config_file))
        notes = [f"{config_file}, for the model's config. No weights were looked at."]
    tokenizer, stops, origin = _tokenizer(settings, config_file, config)
    folder = origin if isinstance(origin, Path) else None
    if not folder:
        notes.append(f"A tokenizer of one token a byte, with a chat template of its own: {origin}")

    held_out = [] if settings.eval_interval == 0 else paths_of(list(settings.eval_prompt_data.values()))
    sources = filter(None, (*paths_of(settings.prompt_data), *held_out))
    absent = [source for source in sources if _is_elsewhere(source, typed, Path(settings.hf_checkpoint))]
    if "DATA_DIR" in os.environ and Path(os.environ["DATA_DIR"]).is_dir():
        absent = []
    notes += [f"{ROWS} made-up sums, for {source}, which is not on this machine." for source in absent]
    stops |= {*settings.rollout_stop_token_ids, *models.media_tokens(config).values()}
    return StandInTask(
        settings,
        config,
        tokenizer,
        tuple(sorted(stops)),
        absent_data=frozenset(absent),
        notes=tuple(notes),
        model_folder=folder,
    )
