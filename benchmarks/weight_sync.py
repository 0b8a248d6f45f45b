"""Times a weight sync from this process into a model in another, by each transport.

Example: python benchmarks/weight_sync.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from relax.backends.models import model_folder, quiet_transformers
from relax.backends.sync import WeightBucket, describe_receiver, make_sender
from relax.config.placement import PlacementSettings


@cache
def weights(model: str) -> dict[str, torch.Tensor]:
    quiet_transformers()
    loaded = AutoModelForCausalLM.from_pretrained(model_folder(model), dtype=torch.float32)
    return {name: parameter.detach() for name, parameter in loaded.named_parameters()}


def load(model: str, bucket: WeightBucket) -> None:
    for name, tensor in bucket.tensors("cpu"):
        weights(model)[name].copy_(tensor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    print(f"{sum(tensor.nbytes for tensor in weights(args.model).values()) / 1e6:.0f} MB")
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as engine,
        tempfile.TemporaryDirectory() as folder,
    ):
        for mode in ("shared", "collective", "disk"):
            settings = PlacementSettings.model_validate({"weight_sync": mode})
            receivers = [describe_receiver(settings, 0)]
            sender = make_sender(settings, receivers, device="cpu", address="127.0.0.1", scratch=Path(folder))
            seconds = []
            for _ in range(1 + args.repeats):
                started = time.perf_counter()
                sender.send(iter(weights(args.model).items()), lambda p: engine.submit(load, args.model, p[0]).result)
                seconds.append(time.perf_counter() - started)
            sender.close()
            # The first one loads the engine's model and makes the buffers.
            print(f"{mode:<10} {statistics.median(seconds[1:]):.3f} s")


if __name__ == "__main__":
    main()
