"""A transformers model, run with our attention in place of its own wherever that gives the same logits."""

import logging
from typing import Any

import numpy as np
import torch
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from relax.backends.models import load_config, model_folder, quiet_transformers, sees_images
from relax.backends.packing import Pack
from relax.backends.score_head import SCORE, new_score_head
from relax.backends.torch.choice import Heads, first_kernels, triton_kernels
from relax.backends.torch.kernels import Attend, indices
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
    """`fast` says whether the model may be run through `kernels`. Otherwise only its own forward is correct."""

    def __init__(
        self, model: Any, settings: Settings, role: str, device: torch.device, *, hooked: bool = False
    ) -> None:
        """`device` is where it will compute. `hooked`: something has been, or will be, hooked into its layers."""
        self.model, self.scores = model, hasattr(model, "score")
        self.head: torch.nn.Module = model.score if self.scores else model.get_output_embeddings()
        self.vision = Vision(model, settings) if sees_images(model.config) else None
        self.cache_shapes: list[tuple[torch.Size, torch.Size]] = []
        """For each layer, the shapes of one token's key and value."""
        self._heads: Heads = set()
        name, choice, dtype = type(model).__name__, settings.kernels, getattr(torch, settings.dtype_on(device.type))
        self.kernels = first_kernels(model, choice, device, dtype, hooked=hooked)
        obstacle = "it sees images" if self.vision else self._declared_obstacle(settings) or self._try_fast_path()
        self.fast = not obstacle
        if self.fast and (choice == "triton" or (choice == "auto" and device.type == "cuda")):
            found = triton_kernels(model, self._heads, device, dtype)
            obstacle, self.kernels = (found, self.kernels) if isinstance(found, str) else (None, found)
        if obstacle and choice == "triton":
            raise UsageError(f"the {role} cannot run {name} with --kernels triton: {obstacle}.")
        if obstacle and not self.vision:
            path = "torch's kernels instead of Triton's" if self.fast else "the plain path"
            logger.warning("The %s runs %s on %s, which is correct but slower: %s.", role, name, path, obstacle)
        elif self.kernels.name == "triton":
            logger.info("The %s runs %s on the Triton kernels.", role, name)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    def tensor(self, values: Any) -> torch.Tensor:
        return indices(values, self.device)

    def outputs(self, rows: Any, images: tuple[bytes, ...] = (), last: int = 0) -> torch.Tensor:
        """The model's own logits or scores for rows of one length, at their `last` positions, or all."""
        ids = self.tensor(rows)
        if self.scores:
            return self.head(self.model.base_model(input_ids=ids, use_cache=False).last_hidden_state[:, -last:])
        seen = self.vision.inputs(ids, images) if self.vision else {}
        return self.model(input_ids=ids, use_cache=False, logits_to_keep=last, **seen).logits[:, -last:]

    def hidden(self, pack: Pack, wanted: Any, attend: Attend | None = None) -> torch.Tensor:
        """The last hidden state of the pack's tokens at the wanted places."""
        tokens, positions, wanted = map(self.tensor, (pack.tokens, pack.positions, wanted))
        return self.kernels.hidden(tokens, positions, attend or self.kernels.pack_attention(pack), wanted)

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
        attend = self.kernels.pack_attention(pack)

        def note(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None) -> torch.Tensor:
            layers.append(layer)
            self.cache_shapes.append((k.shape[1:], v.shape[1:]))
            self._heads.add((q.shape[1:], k.shape[1:], v.shape[1:]))
            return attend(layer, q, k, v, scale)

        obstacle = "it does not let its attention be replaced"
        try:
            self.model.set_attn_implementation("relax")
            hidden = self.hidden(pack, range(len(pack.tokens)), note)
            logits = self.head(hidden)[self.tensor(pack.paths)].float()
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
