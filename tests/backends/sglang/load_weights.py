"""Runs in SGLang's environment, for the models that it can build on a CPU but not run.

For each case in the file that it is given, it builds the model as a server would, sends it an update, and compares the
result with the model that SGLang loads from a checkpoint of the same weights.
"""

import json
import multiprocessing
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))

from relax.backends.sglang import cpu_shim, loader  # noqa: F401

# isort: split
import torch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.models import registry  # noqa: F401
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import PortArgs, prepare_server_args


def build(flags):
    arguments = prepare_server_args(flags)
    arguments.resolve_once()
    port = PortArgs.init_new(arguments).nccl_port
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    config = ModelConfig.from_server_args(arguments)
    bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=port)
    bootstrap.init_layer_runtime(model_config=config)
    return ModelRunner(config, 0.5, 0, port, arguments).model


@torch.no_grad()
def run(case):
    model = build(case["flags"])
    if case["quantized"]:
        loader.poison(False, model, None)
        loader.load_folder(Path(case["quantized"]), model, None)
    loaded = {name: parameter.clone() for name, parameter in model.named_parameters()}
    loader.poison(False, model, None)
    for bucket in torch.load(case["buckets"]):
        model.load_weights(bucket)
    differing = [name for name, parameter in model.named_parameters() if not torch.equal(parameter, loaded[name])]
    result = {"parameters": len(loaded), "unwritten": loader.still_poisoned(model, None), "differing": differing}
    Path(case["result"]).write_text(json.dumps(result))


for each in json.loads(Path(sys.argv[1]).read_text()):
    process = multiprocessing.Process(target=run, args=(each,))  # SGLang keeps its state in globals.
    process.start()
    process.join()
