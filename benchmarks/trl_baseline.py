"""One workload on TRL's GRPOTrainer, in the fastest setting found for it. Prints a JSON object a step."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.gpu.rewards import noise
from benchmarks.harness import read_rows
from relax.backends.models import model_folder
from relax.rewards.text import f1


def main(
    model: str,
    rows: str,
    steps: int,
    device: str,
    dtype: str,
    prompts: int,
    samples: int,
    max_response: int,
    micro_batch: int,
) -> None:
    """In bfloat16 it keeps no fp32 master weights, which is faster."""
    lengths: list[int] = []

    def reward(completions: list[Any], label: list[str], completion_ids: list[Any], **_: Any) -> list[float]:
        lengths[:] = map(len, completion_ids)
        pairs = zip(completions, label, strict=True)
        return [f1(completion[0]["content"], answer) if answer else noise(completion) for completion, answer in pairs]

    class Clock(TrainerCallback):
        last = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if device == "cuda":
                torch.cuda.synchronize()
            before, self.last = self.last, time.perf_counter()
            row = {"seconds": self.last - before, "completion_len_mean": sum(lengths) / len(lengths)}
            print("\nSTEP", json.dumps(row), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            scratch,
            model_init_kwargs={"dtype": getattr(torch, dtype)},
            use_cpu=device == "cpu",
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=prompts * samples // micro_batch,
            num_generations=samples,
            max_completion_length=max_response,
            temperature=1.0,
            beta=0.0,
            learning_rate=1e-6,
            lr_scheduler_type="constant",
            optim="adamw_torch_fused",
            shuffle_dataset=False,
            max_steps=steps,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = Dataset.from_list(read_rows(Path(rows)))
        GRPOTrainer(str(model_folder(model)), reward, config, data, callbacks=[Clock()]).train()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
