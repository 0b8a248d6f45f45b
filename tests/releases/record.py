"""Records this release's public names, and what it stores: python -m tests.releases.record NEW_FOLDER

Each run stops after two steps. `NAME.safetensors` holds the weights of an unbroken run after three.
Copy the folder to tests/releases/VERSION, and never change it afterwards.
"""

import contextlib
import dataclasses
import importlib
import inspect
import json
import re
import shutil
import sys
from pathlib import Path

from relax.algorithms.parts import TABLES
from relax.cli.main import COMMANDS
from relax.config.foreign import ALIASES, NOT_NEEDED
from relax.config.registry import ALGORITHMS
from relax.config.rewards import BUILT_IN_REWARDS
from relax.config.section import flag
from relax.config.settings import Settings
from tests.forked import relax
from tests.runs import write_rows
from tests.tiny import save_tiny_model

ROOT = Path(__file__).parents[2]
SHARED = (
    "--hf-checkpoint model --prompt-data rows.jsonl --rollout-shuffle --rm-type format --rm-format-regex [a-z] "
    "--rollout-batch-size 2 --n-samples-per-prompt 4 --rollout-max-response-len 4 --lr 1e-3 --record-samples all"
)
PUBLIC = ["relax"] + [
    f"relax.{name}" for name in ("algorithms", "doctor", "functional", "record", "rewards", "rollout.custom", "sample")
]
RUNS = {
    "grpo": "--use-kl-loss --kl-target 0.1 --kl-horizon 10 --eval-prompt-data rows.jsonl",
    "ppo-lora": "--algorithm ppo --lora-rank 2 --sft-data rows.jsonl --label-key label --sft-warmup-steps 1",
    "megatron": "--train-backend megatron",
}


def last_weights(run_dir):
    (file,) = max(Path(run_dir).glob("checkpoints/step-*")).glob("model/*.safetensors")
    return file


def surface():
    """The names that users' programs and scripts may hold."""
    names = [*map(flag, [*Settings.model_fields, *ALIASES, *NOT_NEEDED]), *(f"relax {name}" for name in COMMANDS)]
    names += [f"{kind} {name}" for kind, table in (TABLES | {"algorithm": ALGORITHMS}).items() for name in table]
    names += [f"rm_type {name}" for name in BUILT_IN_REWARDS]
    for module in map(importlib.import_module, PUBLIC):
        for name in module.__all__:
            parameters = []
            if inspect.isfunction(value := getattr(module, name)) or dataclasses.is_dataclass(value):
                parameters = inspect.signature(value).parameters
            names += [f"{module.__name__}.{name}", *(f"{module.__name__}.{name}({each})" for each in parameters)]
    return sorted(names)


def documented(names, manual):
    """Those whose last word stands in the manual's code: in a block, or in backticks. It lists every flag."""
    words = set(re.findall(r"[\w-]+", " ".join(re.findall(r"(?s:```.*?```)|`[^`\n]+`", manual))))
    words |= {word.lstrip("-").replace("-", "_") for word in words}
    return [name for name in names if name.startswith("--") or re.findall(r"[\w-]+", name)[-1] in words]


def record():
    manual = "\n".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    Path("surface.txt").write_text("\n".join(documented(surface(), manual)) + "\n")
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}
    save_tiny_model(Path("model"), **shape)
    write_rows(Path("rows.jsonl"), [{"prompt": f"Say {number}:", "label": "ab"} for number in range(5)])
    for name, flags in RUNS.items():
        for run_dir, steps in ((name, 2), ("unbroken", 3)):
            result = relax("train", *f"{SHARED} {flags} --run-dir {run_dir} --num-rollout {steps}".split())
            assert result.returncode == 0, result.stderr
        shutil.copyfile(last_weights("unbroken"), f"{name}.safetensors")
        shutil.rmtree("unbroken")
        Path(f"{name}.metrics.jsonl").write_text(relax("metrics", name).stdout)
    Path("commands.json").write_text(json.dumps({name: f"{SHARED} {flags}" for name, flags in RUNS.items()}, indent=2))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        record()
