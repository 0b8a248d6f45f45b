"""LoRA, with the adapter kept merged into the layers' own weights.

Any kind of layer then runs as it is, and computes with the very weights that the engine gets. A merged weight's
gradient is turned into the adapter's as soon as it arrives, and is not kept. The base weights wait in host memory.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from relax.backends.adapters import FACTORS, STORED_PREFIX, adapted_layers, merged_weight, peft_config
from relax.backends.megatron.blocks.pieces import EVERYTHING, Piece, whole
from relax.backends.megatron.mapping import Local
from relax.backends.megatron.model import Model
from relax.backends.megatron.weights import HFTensor, Weights
from relax.backends.score_head import SCORE
from relax.backends.tensor_files import text_name
from relax.config.settings import Settings


class Adapter:
    """Freezes all but a score head, and adds the adapter to the model's parameters. Each rank holds a factor whole."""

    def __init__(self, model: Model, base: Weights, skeleton: Any, settings: Settings) -> None:
        self._settings, self._config = settings, peft_config(skeleton, settings)
        rank, is_duplicate = settings.lora_rank, model.pg_collection.tp.rank() > 0
        held = {piece.name for local in base.local for piece in local.source.pieces}
        self._factors: dict[str, list[torch.Tensor]] = {}
        self._seeds: dict[str, int] = {}
        tensors, trained, model.adapter = [], [], torch.nn.ParameterList()
        for index, layer in enumerate(adapted_layers(skeleton, settings)):
            rows, columns = skeleton.get_submodule(layer).weight.shape
            pair = [
                HFTensor(f"{layer}.{factor}", shape, {f"{STORED_PREFIX}{layer}.{factor}.weight": ()})
                for factor, shape in zip(FACTORS, [(rank, columns), (rows, rank)], strict=True)
            ]
            tensors += pair
            if (weight := text_name(f"{layer}.weight")) in held:
                self._factors[weight], self._seeds[weight] = [], settings.seed + index
                for tensor in pair:
                    factor = torch.zeros(tensor.shape, dtype=model.config.params_dtype, device=model.device)
                    model.adapter.append(torch.nn.Parameter(factor))
                    self._factors[weight].append(model.adapter[-1])
                    source = whole(text_name(*tensor.stored), is_partial=True)
                    trained.append(Local(model.adapter[-1], source, is_duplicate))
        for local in base.local:
            is_score = local.source.pieces[0].name == SCORE
            local.parameter.requires_grad_(is_score)
            if is_score:
                trained.append(Local(local.parameter, whole(STORED_PREFIX + SCORE), local.is_duplicate))
        tensors += [HFTensor(SCORE, (1, model.shape.hidden), {STORED_PREFIX + SCORE: ()})] * model.scores
        self.weights = Weights(trained, tensors, model.device)
        self._adapted = {local: pieces for local in base.local if (pieces := self._pieces(local))}
        self._bases: dict[Local, torch.Tensor] = {}

    def _pieces(self, local: Local) -> list[Piece]:
        return [piece for piece in local.source.pieces if piece.name in self._factors]

    def start(self) -> Iterator[tuple[Local, torch.Tensor]]:
        """Called once DDP and the optimizer exist, and the base is loaded. Returns the initial values, as peft's."""
        for local, pieces in self._adapted.items():
            self._bases[local] = local.parameter.detach().to("cpu", copy=True)
            local.parameter.requires_grad_().register_post_accumulate_grad_hook(
                functools.partial(self._project, pieces)
            )
        seeds = {down: self._seeds[name] for name, (down, _) in self._factors.items()}
        for local in self.weights.local:
            if local.source.is_partial:
                value, bound = torch.zeros(local.parameter.shape), local.parameter.shape[1] ** -0.5
                if (seed := seeds.get(local.parameter)) is not None:
                    value.uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
                yield local, value

    def _slices(self, piece: Piece) -> tuple[Any, Any, torch.Tensor, torch.Tensor]:
        """The rows and the columns of a piece, and the parts of the two factors that make it."""
        (rows, columns, *_), (down, up) = (*piece.block, EVERYTHING), self._factors[piece.name]
        return rows, columns, down[:, columns], up[rows]

    @torch.no_grad()
    def _project(self, pieces: list[Piece], weight: torch.Tensor) -> None:
        assert weight.grad is not None
        for piece in pieces:
            rows, columns, down, up = self._slices(piece)
            gradient = piece.view(weight.grad).reshape(len(up), -1)
            down_total, up_total = (vars(factor)["main_grad"] for factor in self._factors[piece.name])
            down_total[:, columns].add_(up.T @ gradient, alpha=self._settings.lora_scale)
            up_total[rows].add_(gradient @ down.T, alpha=self._settings.lora_scale)
        weight.grad = None

    @torch.no_grad()
    def _unmerge(self) -> None:
        for local, base in self._bases.items():
            local.parameter.copy_(base)

    @torch.no_grad()
    def merge(self) -> None:
        """Called whenever the adapter has changed. It starts from the base, so that rounding never adds up."""
        self._unmerge()
        for local, pieces in self._adapted.items():
            for piece in pieces:
                *_, down, up = self._slices(piece)
                target = piece.view(local.parameter)
                merged = merged_weight(target.reshape(len(up), -1), down, up, self._settings.lora_scale)
                target.copy_(merged.view(target.shape))

    @contextlib.contextmanager
    def switched_off(self) -> Iterator[None]:
        self._unmerge()
        try:
            yield
        finally:
            self.merge()

    def save_config(self, folder: Path) -> None:
        self._config.base_model_name_or_path = self._settings.hf_checkpoint
        self._config.save_pretrained(folder)
