"""Tiny runs whose gap is to be explained, and generate functions that spoil their tokens as users' own do."""

import hashlib
import json
import shutil

import relax
from relax.rollout.custom import generate, tokenizer
from tests.runs import write_rows

PROMPTS = ["Name a colour.", "Count to three.", "What is 2 + 2?", "Say hello, please."]
TURN_TOKENS = 8
DOWN = "model.layers.1.mlp.down_proj.weight"


def length(response, **_):
    """It differs within a group, so that the weights move."""
    return float(sum(response.encode(errors="replace")) % 7)


def train(folder, model, steps=3, **options):
    """Returns the run's directory."""
    folder.mkdir(exist_ok=True)
    options = {
        "hf_checkpoint": str(model),
        "prompt_data": options.get("prompt_data")
        or write_rows(folder / "rows.jsonl", [{"prompt": p} for p in PROMPTS]),
        "run_dir": str(folder / "run"),
        "num_rollout": steps,
        "rollout_batch_size": 2,
        "n_samples_per_prompt": 4,
        "rollout_max_response_len": 16,
        "lr": 1e-3,
    } | options
    relax.train(reward=length, **options)
    return folder / "run"


def with_config(model, folder, **changes):
    """A copy of the model that differs only in its config."""
    shutil.copytree(model, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return str(folder)


def contents(folder):
    return {path: path.is_file() and hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*")}


async def three_turns(sample, sent=lambda tokens, turn: tokens, kept=lambda reply, turn: reply.tokens):
    """`sent` changes the context on its way to the engine, and `kept` a reply on its way to the trainer."""
    tokens, mask, log_probs = list(sample.tokens), [], []
    for turn in (1, 2, 3):
        reply = await generate(sent(tokens, turn), {"max_new_tokens": TURN_TOKENS})
        observation = tokenizer().encode("\nGo on.\n") * (turn < 3)
        tokens += kept(reply, turn) + observation
        mask += [1] * len(reply.tokens) + [0] * len(observation)
        log_probs += reply.log_probs + [0.0] * len(observation)
    sample.tokens, sample.loss_mask, sample.rollout_log_probs = tokens, mask, log_probs
    sample.response_length, sample.response = len(mask), tokenizer().decode(tokens[-len(mask) :])
    return sample


async def strips_the_third_prompt(args, sample, sampling_params):
    return await three_turns(sample, sent=lambda tokens, turn: tokens[:-1] if turn == 3 else tokens)


async def sends_a_newline_more(args, sample, sampling_params):
    return await three_turns(sample, sent=lambda tokens, turn: tokens + tokenizer().encode("\n") * (turn > 1))


async def sends_text(args, sample, sampling_params):
    return await three_turns(sample, sent=lambda tokens, turn: tokenizer().encode(tokenizer().decode(tokens)))


async def replaces_a_token(args, sample, sampling_params):
    def kept(reply, turn):
        return [7 if (turn, place) == (2, 1) else token for place, token in enumerate(reply.tokens)]

    return await three_turns(sample, kept=kept)


async def shifts_the_log_probs(args, sample, sampling_params):
    sample = await three_turns(sample)
    sample.rollout_log_probs = [*sample.rollout_log_probs[1:], 0.0]
    return sample


async def sends_a_secret_hint(args, sample, sampling_params):
    return await three_turns(sample, sent=lambda tokens, turn: tokens + tokenizer().encode("Hint: 4") * (turn == 2))


async def spoils_one_sample(args, sample, sampling_params):
    return await (strips_the_third_prompt(args, sample, {}) if sample.index == 37 else three_turns(sample))
