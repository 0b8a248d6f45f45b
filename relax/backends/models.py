"""Finds a Hugging Face model, and reads what describes it."""

from __future__ import annotations

import importlib.util
import json
import os
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from relax.backends.model_json import read_json, weight_map
from relax.chat.format import ChatFormat
from relax.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

DESCRIPTION_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
# What a model needs besides its config, weights and tokenizer.
COMPANION_FILES = ("generation_config.json", "*processor_config.json", "chat_template.json")
# The models with towers: each one's name, and the kinds of media that it takes.
MEDIA_MODELS = {
    "idefics3": ("SmolVLM", ("image",)),
    "qwen3_vl": ("Qwen3-VL", ("image", "video")),
    "qwen3_vl_moe": ("Qwen3-VL-MoE", ("image", "video")),
    "qwen3_5": ("Qwen3.5", ("image", "video")),
    "qwen3_5_moe": ("Qwen3.5-MoE", ("image", "video")),
    "qwen3_omni_moe_thinker": ("Qwen3-Omni", ("image", "video", "audio")),
}


def has_weights(folder: Path) -> bool:
    for index in folder.glob("*.index.json"):
        if all((folder / shard).exists() for shard in set(weight_map(index).values())):
            return True
    return (folder / "model.safetensors").exists() or (folder / "pytorch_model.bin").exists()


def model_folder(name: str, *, weights: bool = True) -> Path:
    """The local folder of a model, downloaded if need be. A cached model needs no network."""
    path = Path(name).expanduser()
    if os.path.isdir(path):  # noqa: PTH112 (Path's version raises if a folder may not be entered)
        if not (path / "config.json").exists():
            if (path / "adapter_config.json").exists():
                raise UsageError(f"{name} holds only a LoRA adapter. `relax export` merges a run's into a model.")
            raise UsageError(f"the model folder {name} holds no config.json.")
        if weights and not has_weights(path):
            raise UsageError(f"the model folder {name} lacks its weights: model.safetensors, or a shard of them.")
        return path
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or path.exists():
        raise UsageError(f"the model folder {name} does not exist.")
    return _from_hub(name, weights)


def _from_hub(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, "config.json")
    if isinstance(cached, str):
        folder = Path(cached).parent
        if (folder / "tokenizer_config.json").exists() and (not weights or has_weights(folder)):
            return folder
    try:
        # Exports for other runtimes lie in subfolders, and can be many times the size of the model.
        for extra in (["*.safetensors"], ["pytorch_model*.bin"]) if weights else ([],):
            folder = Path(snapshot_download(name, allow_patterns=DESCRIPTION_FILES + extra, ignore_patterns=["*/*"]))
            if has_weights(folder):
                break
    except Exception as error:
        raise UsageError(f"the model {name} is not a folder, and could not be downloaded: {_why(error)}") from None
    return model_folder(str(folder), weights=weights)


def _why(error: Exception) -> str:
    """Explains a failed download. The hub's first line is only a status, which is 401 for a mistyped name too."""
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

    sign_in = "set HF_TOKEN or run `hf auth login`."
    if isinstance(error, GatedRepoError):
        return f"it is gated. Accept its terms on its page of the hub, and {sign_in}"
    if isinstance(error, RepositoryNotFoundError):
        return f"the hub shows no such model. Check the name; if it is private, {sign_in}"
    if isinstance(error, HfHubHTTPError) and error.response.status_code == 401:
        return f"the hub refused the token. To give another, {sign_in}"
    return str(error).strip().partition("\n")[0] or type(error).__name__


def quiet_transformers() -> None:
    """Keeps progress bars and advice out of job logs, unless the user asked for them."""
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        from transformers.utils import logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()


def _load(loader: Any, what: str, path: Path, trust_remote_code: bool) -> Any:
    quiet_transformers()
    try:
        return loader.from_pretrained(path, trust_remote_code=trust_remote_code)
    except Exception as error:
        hint = " Pass --trust-remote-code to allow it." if "trust_remote_code" in str(error) else ""
        raise UsageError(f"cannot read the {what} in {path}: {str(error).strip().splitlines()[0]}{hint}") from None


def load_config(name: str, trust_remote_code: bool = False) -> PreTrainedConfig:
    """`name` may also be a config.json file. Of Qwen3-Omni it returns the thinker's, which is all that is trained."""
    from transformers import AutoConfig

    path = Path(name) if Path(name).is_file() else model_folder(name, weights=False)
    config = _load(AutoConfig, "model config", path, trust_remote_code)
    if config.model_type != "qwen3_omni_moe":
        return config
    if quantization := getattr(config, "quantization_config", None):
        config.thinker_config.quantization_config = quantization
    return config.thinker_config


def load_tokenizer(name: str, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    folder = model_folder(name, weights=False)
    tokenizer = _load(AutoTokenizer, "tokenizer", folder, trust_remote_code)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise UsageError(f"the model folder {folder} holds no tokenizer.")
    if (file := folder / "chat_template.json").exists():  # This is the processor's template, which handles images.
        if "chat_template" not in (stated := read_json(file)):
            raise UsageError(f"{file} has no chat_template.")
        tokenizer.chat_template = stated["chat_template"]
    return tokenizer


def refuse_old_transformers(config: PreTrainedConfig) -> None:
    """For a model with towers, whose modules older versions arrange otherwise."""
    if tuple(map(int, (installed := version("transformers")).split(".")[:2])) < (5, 27):
        needs = f"transformers 5.27 or later, not {installed}"
        raise UsageError(f"a {config.model_type} model needs {needs}: pip install 'relax-rl[vision]'")


def load_processor(source: Path | dict[str, Any], loader: str) -> Any:
    """`loader` names a class of transformers. `source` is a model's folder, or its preprocessor_config.json."""
    if not importlib.util.find_spec("PIL"):
        raise UsageError("images, video and audio need an extra: pip install 'relax-rl[vision]'")
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    kind = AutoImageProcessor if loader == "AutoImageProcessor" else getattr(transformers, loader)
    if isinstance(source, Path):
        return _load(kind, "processor", source, False)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(source))
        return _load(kind, "processor", Path(folder), False)


def has_towers(config: PreTrainedConfig) -> bool:
    return config.model_type in MEDIA_MODELS


def is_thinker(config: PreTrainedConfig) -> bool:
    return config.model_type == "qwen3_omni_moe_thinker"


def media_tokens(config: PreTrainedConfig) -> dict[str, int]:
    """For each kind of media that the model takes, the token that stands for one of its features."""
    return {kind: getattr(config, f"{kind}_token_id") for kind in MEDIA_MODELS.get(config.model_type, ("", ()))[1]}


def deep_stack_levels(config: PreTrainedConfig) -> int:
    """How many of the language model's first layers get features of the vision tower added to their output."""
    return len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", None) or ())


def has_score_head(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def refuse_unless_causal(config: PreTrainedConfig, name: str) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    known = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or getattr(config, "auto_map", None)
    masked = any("Masked" in architecture for architecture in config.architectures or ())
    if not (known or has_towers(config)) or masked or getattr(config, "is_encoder_decoder", False):
        raise UsageError(f"{name} is a {config.model_type} model, not a causal language model.")


def refuse_unless_scorer(config: PreTrainedConfig, name: str) -> None:
    """Checks a model that has, or is about to get, a score head with one output."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as KNOWN

    refuse_unless_causal(config, name)
    if config.model_type not in KNOWN or has_towers(config) or "bert" in config.model_type:
        raise UsageError(f"{name} is a {config.model_type} model, which Relax cannot give a score head.")
    if has_score_head(config) and config.num_labels != 1:
        raise UsageError(f"{name} has {config.num_labels} outputs, but a critic or a reward model has one.")


def context_length(config: PreTrainedConfig, unstated: int = 1 << 30) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or unstated


def stop_token_ids(name: str, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The template's end-of-turn tokens, and the EOS tokens that the model declares, often in only one file."""
    declared: list[Any] = []
    folder = model_folder(name, weights=False)
    for file in (folder / "config.json", folder / "generation_config.json"):
        config = read_json(file) if file.exists() else {}
        for ids in (section.get("eos_token_id") for section in (config, config.get("text_config") or {})):
            declared += ids if isinstance(ids, list) else [ids]
    return ChatFormat(tokenizer).stop_token_ids(token for token in declared if isinstance(token, int))
