import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from relax.backends.torch import triton as package

LAUNCHED = {
    f"{file.stem}.{name}"
    for file in Path(package.__file__).parent.glob("*.py")
    for name in re.findall(r"\b(_[a-z_]+)\[(?:grid|\()", file.read_text())
}


@pytest.mark.parametrize(
    ("shape", "tensor_cores", "shared_kb"),
    # Qwen3-1.7B's heads twice to an H100's multiprocessor, and odd ones within the limit of any Ampere card.
    [("90 qwen3 16 8 128 bfloat16", "wgmma", 113), ("80 qwen2 14 2 80 bfloat16", "mma.sync", 99)],
    ids=["sm_90", "sm_80"],
)
def test_every_kernel_compiles_and_the_engine_and_the_trainer_get_the_same_binaries(
    tmp_path, shape, tensor_cores, shared_kb
):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.backends.torch.triton.compiled", *shape.split()]
    launches = list(map(json.loads, subprocess.check_output(command, env=environment, text=True).splitlines()))
    assert {each["kernel"] for each in launches} == LAUNCHED and len(LAUNCHED) > 10
    trainers = {each["hash"] for each in launches if each["stage"] == "training"}
    assert {each["kernel"] for each in launches if each["hash"] not in trainers} == {
        "attention._store",
        "sampling._draw",
    }
    for each in launches:
        assert each["shared"] <= shared_kb * 1024 and each["STACK"] <= 128 and "atom." not in each["instructions"], each
        if each["kernel"].startswith(("attention._forward", "pack_attention", "products")):
            assert {tensor_cores, "cp.async"} <= set(each["instructions"]), each
