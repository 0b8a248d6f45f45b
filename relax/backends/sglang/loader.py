"""Runs in each rank of a server that we own, as its --custom-weight-loader.

A rank thus takes a parcel just as the torch engine does, by any transport and under our deadlines.
"""

import base64
import pickle
from pathlib import Path
from typing import Any

import torch

from relax.backends.sync import Parcel


def wrap(parcel: Parcel, report: Path) -> str:
    """What /update_weights_from_tensor takes for one rank: a list of named tensors. The parcel travels as a name."""
    named_tensors = [(pickle.dumps((parcel, str(report))), torch.empty(0))]
    return base64.b64encode(pickle.dumps(named_tensors)).decode()


def load(model: Any, named_tensors: list[tuple[bytes, torch.Tensor]]) -> None:
    [(name, marker)] = named_tensors
    parcel, report = pickle.loads(name)
    try:
        # SGLang has moved the marker to this rank's device. With no pipeline, the world is the tensor-parallel group.
        model.load_weights(list(parcel.tensors(marker.device, torch.distributed.get_rank())))
        if marker.is_cuda:
            torch.cuda.synchronize()
    except Exception as error:
        # Raising would end this server, when the fault is most often another engine's death.
        Path(report).write_text(f"{type(error).__name__}: {error}")
