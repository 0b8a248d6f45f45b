"""Compiles, for a GPU that need not be there, whatever a pass of each kind launches. Prints a JSON line a launch.

Usage: python -m tests.backends.torch.triton.compiled CAPABILITY MODEL_TYPE HEADS KEY_HEADS HEAD_SIZE DTYPE
"""

import json
import random
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import transformers
import triton
from triton.backends.compiler import GPUTarget

from relax.backends.packing import Pack
from relax.backends.protocols import Request, Sampling
from relax.backends.torch.decoding import Row
from relax.backends.torch.kernels import indices
from relax.backends.torch.kv_cache import KVCache
from relax.backends.torch.paged_decoder import prefill
from relax.backends.torch.scheduler import Chunk
from relax.backends.torch.triton import sampling
from relax.backends.torch.triton.attention import HeadShape
from relax.backends.torch.triton.kernels import TritonKernels

CPU, stage, usage = torch.device("cpu"), "", {}
launch = triton.JITFunction.run


def compile_only(function, *arguments, **options):
    kernel = launch(function, *arguments, **options | {"warmup": True})
    if kernel.hash not in usage:
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        usage[kernel.hash] = {name: int(re.search(rf"{name}:(\d+)", report)[1]) for name in ("REG", "STACK")}
    found = {"kernel": f"{function.module.rpartition('.')[2]}.{function.__name__}", "stage": stage, "hash": kernel.hash}
    found |= {"instructions": sorted(set(re.findall(r"wgmma|mma\.sync|cp\.async|atom\.", kernel.asm["ptx"])))}
    print(json.dumps(found | usage[kernel.hash] | {"shared": kernel.metadata.shared}))
    if function is sampling._draw:
        arguments[4].zero_()


def main(capability, model_type, heads, key_heads, size, dtype):
    global stage
    target = GPUTarget("cuda", int(capability), 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_only
    shape = HeadShape(int(heads), int(key_heads), int(size), getattr(torch, dtype))
    sizes = {"num_attention_heads": shape.heads, "num_key_value_heads": shape.key_heads, "head_dim": shape.size}
    sizes |= {"hidden_size": shape.heads * shape.size, "intermediate_size": 384, "vocab_size": 4224}
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=shape.dtype)
    kernels = TritonKernels(model, shape, CPU)

    stage, pack = "training", Pack.of([np.arange(3)])
    hidden = kernels.hidden(
        *(indices(x, CPU) for x in (pack.tokens, pack.positions)), kernels.pack_attention(pack), indices([2], CPU)
    )
    kernels.log_probs(hidden, np.array([0]), np.array([1]), 0.7, False)[0].sum().backward()
    head = torch.Size([shape.key_heads, shape.size])
    cache = KVCache([(head, head)], 3, shape.dtype, CPU)
    row = Row(Request(list(range(16)), [0], Sampling(2)), random.Random(0), pages=[1, 2])
    with torch.no_grad():
        stage = "prefill"
        prefill(kernels, cache, [Chunk([row], 0, row.request.tokens)])
        stage = "decoding"
        row.append(0, 0.0)
        kernels.decode(cache, [row])


if __name__ == "__main__":
    main(*sys.argv[1:])
