"""Generation alone: one step's prompts, each response at full length. Prints tokens a second for one engine."""

import asyncio
import sys
import time

from benchmarks.harness import MODEL, PROMPTS, SAMPLES, WORKLOADS, read_rows
from relax.backends.factory import make_engine
from relax.backends.models import load_tokenizer, model_folder
from relax.backends.protocols import Request, Sampling
from relax.config.settings import Settings


def prompts_of(workload: str) -> list[list[int]]:
    tokenizer, rows = load_tokenizer(MODEL), read_rows(WORKLOADS[workload][0])[:PROMPTS]
    return [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False) for row in rows]


def report(workload: str, tokens: int, started: float) -> None:
    assert tokens == PROMPTS * SAMPLES * WORKLOADS[workload][1]
    print("\nRATE", workload, tokens / (time.perf_counter() - started), flush=True)


async def through_relax(backend: str, workloads: list[str], device: str) -> None:
    settings = Settings(hf_checkpoint=MODEL, rollout_backend=backend, dtype="float32", rollout_max_response_len=96)
    engine = make_engine(settings, int(device == "cuda"))
    try:
        await engine.generate([Request([5] * 64, list(range(SAMPLES)), Sampling(2))])
        for workload in workloads:
            sampling = Sampling(WORKLOADS[workload][1])
            requests = [Request(prompt, list(range(SAMPLES)), sampling) for prompt in prompts_of(workload)]
            started = time.perf_counter()
            groups = await engine.generate(requests)
            report(workload, sum(len(completion.tokens) for group in groups for completion in group), started)
    finally:
        await engine.close()


def through_transformers(workloads: list[str], device: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(model_folder(MODEL), dtype=torch.float32).to(device)

    def generate(prompts: list[list[int]], length: int) -> int:
        sampling = GenerationConfig(max_new_tokens=length, do_sample=True, top_k=0, eos_token_id=-1, pad_token_id=0)
        # Small pages let a group share its prompt.
        batching = ContinuousBatchingConfig(page_size=16, num_blocks=1024, max_batch_tokens=512)
        outputs = model.generate_batch(prompts, sampling, batching, warmup=False)
        return sum(len(output.generated_tokens) for output in outputs.values())

    generate([[5] * 64] * SAMPLES, 2)
    for workload in workloads:
        prompts = [prompt for prompt in prompts_of(workload) for _ in range(SAMPLES)]
        started = time.perf_counter()
        report(workload, generate(prompts, WORKLOADS[workload][1]), started)


if __name__ == "__main__":
    name, device, *workloads = sys.argv[1:]
    if name == "transformers":
        through_transformers(workloads, device)
    else:
        asyncio.run(through_relax(name, workloads, device))
