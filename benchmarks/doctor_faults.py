"""Provokes faults for real with `relax train`, and prints what the doctor names. From the repository's root:

    python -m benchmarks.doctor_faults runs/faults            # every case
    python -m benchmarks.doctor_faults runs/faults tiny-high-lr

The tiny model is first taught, in a few seconds, to echo a digit some of the time and then ramble, so that it has
something to learn and something to lose. `--copy-to` saves small copies, as in tests/doctor/recordings/.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

from relax.doctor import diagnose
from relax.doctor.diagnosis import settings_of
from relax.record import Recorder, Run

REWARD = "--custom-rm-path benchmarks/doctor_rewards.py:"
COMMON = "--rollout-batch-size 4 --n-samples-per-prompt 8 --seed 1 --save-interval 0"
TINY = (
    "--hf-checkpoint {out}/model --prompt-data {out}/digits.jsonl --num-rollout 30 --rollout-max-response-len 32 "
    f"--lr 3e-4 {REWARD}first_digit"
)
KEPT_SETTINGS = """dtype lr seed rollout_batch_size n_samples_per_prompt rollout_max_response_len eval_pass_reward
max_staleness"""

# Name: the signature to expect, and the flags. A later flag overrides an earlier one.
CASES = {
    "tiny-healthy": (None, f"{TINY} --use-kl-loss"),
    "tiny-high-lr": ("KL_BLOWUP", f"{TINY} --use-kl-loss --lr 0.1"),
    "tiny-zero-lr": ("GRAD_PATHOLOGY", f"{TINY} --lr 0"),
    "tiny-constant-reward": ("REWARD_STD_DEATH", f"{TINY} {REWARD}constant"),
    "tiny-length-reward": ("REWARD_HACK_LENGTH", f"{TINY} {REWARD}length"),
    "tiny-format-reward": ("FORMAT_GAMING", f"{TINY} {REWARD}format_and_hopeless_answer --lr 1e-3"),
    "tiny-short-limit": ("TRUNCATION_STARVE", f"{TINY} --rollout-max-response-len 2"),
    "tiny-flaky-grader": ("GRADER_FAILING", f"{TINY} {REWARD}flaky"),
    "tiny-healthy-many-updates": (None, f"{TINY} --global-batch-size 2 --eps-clip 0.02"),
    "tiny-stale-weights": ("STALENESS_SATURATED", f"{TINY} --max-staleness 4 --global-batch-size 2 --lr 2e-5"),
    "tiny-wrong-labels": (
        "HELDOUT_DIVERGENCE",
        f"{TINY} --prompt-data {{out}}/sevens.jsonl --eval-prompt-data digits {{out}}/digits.jsonl --eval-interval 5",
    ),
}


def prepare(out: Path) -> None:
    import torch
    import transformers

    from tests.tiny import EOS, save_tiny_model, tiny_tokenizer

    draw, digits = random.Random(0), "0123456789"
    for name, label in (("digits", lambda digit: digit), ("sevens", lambda digit: "7")):
        rows = [json.dumps({"prompt": f"Echo {digit}:", "label": label(digit)}) + "\n" for digit in digits * 4]
        (out / f"{name}.jsonl").write_text("".join(rows))
    model = transformers.AutoModelForCausalLM.from_pretrained(save_tiny_model(out / "untaught"))
    tokenizer, optimizer = tiny_tokenizer(), torch.optim.Adam(model.parameters(), 3e-3)

    def example() -> list[int]:
        digit = draw.choice(digits)
        answer = digit if draw.random() < 0.3 else draw.choice(digits)
        ramble = "".join(draw.choices("abcdefgh", k=1 + min(int(draw.expovariate(1 / 4)), 20)))
        tokens = tokenizer.encode(f"Echo {digit}:{answer}{ramble}{'.' * (draw.random() < 0.2)}")
        return [*tokens, EOS] + [-100] * (31 - len(tokens))

    for _ in range(300):
        labels = torch.tensor([example() for _ in range(32)])
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    tokenizer.save_pretrained(out / "model")
    model.save_pretrained(out / "model")


def small_copy(run: Run, target: Path) -> None:
    """The metrics to four digits, and a few settings: nothing that names a path or a host."""

    def rounded(value: object) -> object:
        if isinstance(value, list):
            return [rounded(item) for item in value]
        return float(f"{value:.4g}") if isinstance(value, float) else value

    settings = {name: settings_of(run)[name] for name in KEPT_SETTINGS.split()}
    shutil.rmtree(target, ignore_errors=True)
    with Recorder(target, settings) as recorder:
        for row in run.steps():
            recorder.log_step(
                row["step"], {n: value if n == "timestamp" else rounded(value) for n, value in row.items()}
            )
    for path in target.iterdir():
        if path.name == "events.jsonl":
            path.write_text("")
        elif path.name not in ("run.json", "metrics.jsonl", "samples.jsonl"):
            path.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="holds the runs; a finished one is not run again")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--copy-to", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    out, missed = options.out.absolute(), 0
    out.mkdir(parents=True, exist_ok=True)
    if not (out / "model" / "model.safetensors").exists():
        prepare(out)
    for name in options.cases or CASES:
        expected, flags = CASES[name]
        if not (out / name).exists() or Run.open(out / name).status != "finished":
            words = [word.format(out=out) for word in f"{COMMON} {flags} --run-dir {{out}}/{name}".split()]
            with (out / f"{name}.log").open("w") as log:
                subprocess.run([sys.executable, "-m", "relax", "train", *words], stdout=log, stderr=log, check=True)
        run = Run.open(out / name)
        found = {f.signature_id: f for f in diagnose(run).findings if f.severity != "info"}
        missed += expected not in found if expected else bool(found)
        named = ", ".join(f"{f.signature_id} ({f.severity}, from {f.first_step})" for f in found.values())
        print(f"{name}: {named or 'no warning'}", flush=True)
        if options.copy_to:
            small_copy(run, options.copy_to / name)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
