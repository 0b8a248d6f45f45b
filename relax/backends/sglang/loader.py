"""Runs in each rank of a server that we own, as its --custom-weight-loader.

A rank thus receives a weight bucket just as the torch engine does, by any transport and under our deadlines.
"""

import base64
import importlib
import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from relax.backends.sync import WeightBucket
from relax.backends.sync.contents import loaded_together
from relax.backends.sync.transport import Weights
from relax.backends.tensor_files import TensorFiles
from relax.errors import RelaxError

FOLDER_BUCKET_BYTES = 1 << 30

Task = Callable[[Any, torch.device], Any]
"""Takes a rank's model and device. What it returns is reported as JSON."""


def wrap(task: Task, reports: Path) -> str:
    """One rank's payload for /update_weights_from_tensor: a list of named tensors, with the task pickled as a name."""
    named_tensors = [(pickle.dumps((task, str(reports))), torch.empty(0))]
    return base64.b64encode(pickle.dumps(named_tensors)).decode()


def load(model: Any, named_tensors: list[tuple[bytes, torch.Tensor]]) -> None:
    [(name, marker)] = named_tensors
    task, reports = pickle.loads(name)
    try:
        with torch.no_grad():
            report = {"result": task(model, marker.device)}  # SGLang has moved the marker to this rank's device.
    except Exception as error:
        # Raising would end this server, when the fault is most often another engine's death.
        report = {"error": f"{type(error).__name__}: {error}"}
    gathered = _ranks().all_gather_object(report)
    if torch.distributed.get_rank() == 0:  # The others may be on nodes that do not see the file.
        Path(reports).write_text(json.dumps(gathered))


def _ranks() -> Any:
    """SGLang's tensor-parallel group, which is all the engine's ranks."""
    return importlib.import_module("sglang.srt.distributed.parallel_state").get_tp_group()


@dataclass(frozen=True)
class RelayedBucket(WeightBucket):
    """For an engine that spans nodes: rank 0 receives the bucket, and broadcasts it in the engine's own group.

    So every transport serves. A broadcast from the trainer would have to be gloo's whenever the two share a GPU.
    """

    source: WeightBucket

    def fetch(self, device: torch.device, rank: int) -> torch.Tensor:
        problem = None
        try:
            if rank == 0:
                buffer = self.source.fetch(device, 0)[: self.nbytes].to(device)
            else:
                buffer = torch.empty(self.nbytes, dtype=torch.uint8, device=device)
        except Exception as error:
            problem = f"rank {rank} got no bucket: {error}"
        # No rank may wait in the broadcast for one that has failed.
        if problem := next(filter(None, _ranks().all_gather_object(problem)), None):
            raise RelaxError(problem)
        return _ranks().broadcast(buffer)


def _own_biases(weights: Weights) -> Weights:
    """SGLang's later ranks zero a bias of gpt-oss in place, and the ranks may share a bucket's memory."""
    return ((name, tensor.clone() if name.endswith("_bias") else tensor) for name, tensor in weights)


def load_folder(folder: Path, model: Any, device: torch.device) -> None:
    """Loads a quantized checkpoint as plain weights, a few tensors at a time."""
    files, groups, size = TensorFiles(folder), [], 0
    # In reverse order of their names, q_a_proj comes before the kv_a_proj_with_mqa that it waits for.
    for group in loaded_together((name, files.read(name)) for name in sorted(files.names.values(), reverse=True)):
        groups += group
        if (size := size + sum(tensor.nbytes for _, tensor in group)) > FOLDER_BUCKET_BYTES:
            model.load_weights(groups)
            groups, size = [], 0
    model.load_weights(groups)


def load_bucket(bucket: WeightBucket, model: Any, device: torch.device) -> int:
    """Returns the most bytes that this rank has held on its GPU."""
    # With no pipeline, the world is the tensor-parallel group.
    model.load_weights(list(_own_biases(bucket.tensors(device, torch.distributed.get_rank()))))
    if device.type != "cuda":
        return 0
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated()


def hear_one_by_one(model: Any, device: torch.device) -> None:
    """Qwen3-Omni stacks the spectrograms of a batch, and would crash on two of different lengths."""
    together = model.thinker.get_audio_feature
    model.thinker.get_audio_feature = lambda items: torch.cat([together([item]).flatten(0, -2) for item in items])


def _pieces(parameter: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Splits a parameter into chunks, so that a chunk's mask fits in memory beside a full KV cache."""
    rows = torch.atleast_1d(parameter.data)
    return rows.chunk(1 + rows.numel() // 2**26) if parameter.is_floating_point() else ()


def poison(spare_zeros: bool, model: Any, device: torch.device) -> None:
    """Fills the parameters with NaN. Zeros may be padding, which no update writes."""
    for piece in (piece for parameter in model.parameters() for piece in _pieces(parameter)):
        if spare_zeros:
            piece.masked_fill_(piece != 0, torch.nan)
        else:
            piece.fill_(torch.nan)


def still_poisoned(model: Any, device: torch.device) -> list[str]:
    return [name for name, value in model.named_parameters() if any(piece.isnan().any() for piece in _pieces(value))]
