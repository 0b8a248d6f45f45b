"""A transformers model, run with our attention in place of its own wherever that gives the same logits."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from relax.backends.attention import PackAttention
from relax.backends.models import load_config, model_folder, quiet_transformers, sees_images
from relax.backends.packing import Pack
from relax.backends.score_head import SCORE, new_score_head
from relax.backends.torch import llama
from relax.backends.torch.llama import Attend
from relax.backends.torch.native.attention import NativeAttention
from relax.backends.torch.native.library import kernels_for
from relax.backends.torch.vision import Vision
from relax.config.settings import Settings
from relax.errors import UsageError

logger = logging.getLogger(__name__)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    relax_attend: Attend,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or options.get("softcap") or options.get("s_aux") is not None:
        raise NotImplementedError("its attention has a bias, a cap or sinks")
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    return relax_attend(module.layer_idx, query, key, value, scaling)[None], None


AttentionInterface.register("relax", _attention)


def load_model(name: str, settings: Settings, dtype: torch.dtype) -> Any:
    quiet_transformers()
    kind, options = AutoModelForCausalLM, {"trust_remote_code": settings.trust_remote_code, "dtype": dtype}
    if settings.algorithm_spec.trains_scorer:
        kind, options = AutoModelForSequenceClassification, options | {"num_labels": 1}
    elif sees_images(load_config(name, settings.trust_remote_code)):
        kind = AutoModelForImageTextToText
    model, report = kind.from_pretrained(model_folder(name), output_loading_info=True, **options)
    if SCORE in report["missing_keys"]:
        model.score.weight.data.copy_(new_score_head(model.score.in_features, settings.seed))
    if missing := sorted(set(report["missing_keys"]) - {SCORE}):
        raise UsageError(f"the model {name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    for parameter in model.parameters():
        # Realigns a tensor mapped from its file. Rounding can depend on alignment, and resumes must be exact.
        if parameter.data_ptr() % 64:
            parameter.data = parameter.data.clone()
    # Dropout stays off in training too: the trainer must score tokens as the engine sampled them.
    return model.eval()


class Network:
    """`fast` says whether `hidden` and `head` may be used. Otherwise only the model's own forward is correct."""

    def __init__(self, model: Any, settings: Settings, role: str, *, stock_layers: bool = False) -> None:
        """`stock_layers`: something has been, or will be, hooked into the model's own layers."""
        self.model, self.scores = model, hasattr(model, "score")
        self.head: torch.nn.Module = model.score if self.scores else model.get_output_embeddings()
        self.vision = Vision(model, settings) if sees_images(model.config) else None
        self.fused = llama.covers(model) and not stock_layers
        """Whether the fast path runs our own layers, too."""
        self.cache_shapes: list[tuple[torch.Size, torch.Size]] = []
        """For each layer, the shapes of one token's key and value."""
        obstacle = None if self.vision else self._declared_obstacle(settings) or self._try_fast_path()
        self.fast = not (obstacle or self.vision)
        if obstacle:
            name = type(model).__name__
            logger.warning("The %s runs %s on the plain path, which is correct but slower: %s.", role, name, obstacle)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(np.asarray(values), dtype=torch.int64, device=self.device)

    def outputs(self, rows: Any, images: tuple[bytes, ...] = (), last: int = 0) -> torch.Tensor:
        """The model's own logits or scores for rows of one length, at their `last` positions, or all."""
        ids = self.tensor(rows)
        if self.scores:
            return self.head(self.model.base_model(input_ids=ids, use_cache=False).last_hidden_state[:, -last:])
        seen = self.vision.inputs(ids, images) if self.vision else {}
        return self.model(input_ids=ids, use_cache=False, logits_to_keep=last, **seen).logits[:, -last:]

    def hidden(self, tokens: Any, positions: Any, attend: Attend, wanted: Any) -> torch.Tensor:
        """The last hidden state of the tokens at the wanted places."""
        tokens, positions, wanted = map(self.tensor, (tokens, positions, wanted))
        if self.fused:
            return llama.hidden(self.model, tokens, positions, attend, wanted)
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        states = self.model.base_model(**inputs, use_cache=False, relax_attend=attend).last_hidden_state
        return states[0].index_select(0, wanted)

    def hidden_of_pack(
        self, pack: Pack, wanted: Any, on_keys: Callable[[int, torch.Tensor, torch.Tensor], None] | None = None
    ) -> torch.Tensor:
        """`on_keys` is called with each layer's keys and values."""
        library = self.fused and kernels_for(self.model.base_model.layers[0].self_attn.head_dim)
        attention = NativeAttention(pack, library) if library else PackAttention(pack, self.device, self.dtype)

        def attend(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None) -> torch.Tensor:
            if on_keys:
                on_keys(layer, k, v)
            return attention(q, k, v, scale)

        return self.hidden(pack.tokens, pack.positions, attend, wanted)

    def _declared_obstacle(self, settings: Settings) -> str | None:
        """Finds obstacles that a short trial would miss, since they need long sequences or large logits."""
        config = self.model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        if other := kinds - {"full_attention", "sliding_attention"}:
            return f"it has {min(other)} layers"
        window = getattr(config, "sliding_window", None)
        if window and kinds != {"full_attention"}:
            response = max(settings.rollout_max_response_len, settings.eval_max_response_len or 0)
            if settings.drivers and (settings.max_episode_tokens or window + 1) > window:
                return f"its window of {window} tokens may be less than --max-episode-tokens"
            if not settings.rollout_max_prompt_len or settings.rollout_max_prompt_len + response > window:
                return f"its window of {window} tokens may be less than --rollout-max-prompt-len plus a response"
        if getattr(config, "final_logit_softcapping", None):
            return "it caps its logits"
        if getattr(config, "rope_parameters", None) and config.rope_parameters.get("rope_type") == "longrope":
            return "its position encoding changes with the length of a sequence"
        return None

    @torch.no_grad()
    def _try_fast_path(self) -> str | None:
        """Switches to our attention, and keeps it only if a branching pack gives the model's own logits."""
        config = self.model.config
        sequences = [np.array([3, 1, 4, 1, 5]), np.array([3, 1, 4, 9, 2])]
        expected = self.outputs(sequences).float()
        own, pack, layers = config._attn_implementation, Pack.of(sequences), []

        def note(layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
            layers.append(layer)
            self.cache_shapes.append((key.shape[1:], value.shape[1:]))

        obstacle = "it does not let its attention be replaced"
        try:
            self.model.set_attn_implementation("relax")
            logits = self.head(self.hidden_of_pack(pack, np.concatenate(pack.paths), note)).view_as(expected).float()
        except Exception as error:
            obstacle = str(error) if isinstance(error, NotImplementedError) else obstacle
        else:
            if layers == list(range(config.get_text_config().num_hidden_layers)):
                tolerance = 1e-3 if self.dtype == torch.float32 else 0.1
                if (logits - expected).norm() <= tolerance * expected.norm():
                    return None
                obstacle = "packing changes its logits"
        self.model.set_attn_implementation(own)
        return obstacle
