import tracemalloc

import pytest

from relax.logs.lines import parse
from relax.logs.progress import step_in
from relax.logs.triage import Triager, triage
from tests.logs.helpers import CORPUS, DRIVER_DIES, NOISE, OOM, TIMEOUT, by, diagnose, steps, traceback

FAILED = (
    "Job 'raysubmit_1' failed\nStatus message: Job entrypoint command failed with exit code 1, last available logs:\n"
)
DISK = "(raylet) [2026-01-01 10:00:00,1 E 4 4] file_system_monitor.cc:116: /tmp/ray is over 95% full\n"
QUOTED = traceback(OOM, "/usr/lib/python3.12/site-packages/torch/nn/linear.py")


def test_interleaved_tracebacks_are_joined_per_actor():
    first = by("A pid=1", traceback("KeyError: 'instruction'", "/job/datasets/prompts.py")).splitlines(True)
    second = by("B pid=2", traceback("RuntimeError: Connection closed by peer")).splitlines(True)
    diagnosis = diagnose(*(b + NOISE + a for a, b in zip(first, second, strict=True)))
    assert (diagnosis.cause, diagnosis.actor, diagnosis.line_number) == ("bad_data", "A pid=1", 12)
    assert [line[:9] for line in diagnosis.context] == ["(A pid=1)"] * 4


@pytest.mark.parametrize(
    "prefix",
    [
        "[rank3]: ",
        "3: ",
        "[default3]:[rank3]: ",
        "2026-01-01T10:00:00.123456789Z ",
        "(Engine pid=1, ip=192.0.2.1) (EngineCore_DP0 pid=22) ERROR 10-25 13:08:43 [core.py:708] ",
        "(ServeReplica:app:Rollout pid=4) ",
        "(pid=4) ",
        "[36m(A pid=4)[0m ",
        "[2026-01-01 10:00:00] (A pid=4) ",
        "  | ",
        "Tue May 20 21:16:06 2025[1,0]<stdout>:",
        "ERROR 2026-01-01T10:00:00.123456789Z ",
    ],
)
def test_prefixes(prefix):
    text = traceback("KeyError: 'instruction'", "/job/datasets/prompts.py")
    assert diagnose(*(prefix + line for line in text.splitlines(True))).cause == "bad_data"


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        # The root arrives after its symptoms.
        (TIMEOUT + by("A pid=1", traceback(OOM)), "cuda_oom"),
        (
            traceback("RuntimeError: NCCL error: unhandled system error")
            + "(raylet) 1 Workers killed due to memory pressure\n",
            "host_oom",
        ),
        # A timeout ends in an abort, or even a segfault.
        (TIMEOUT + by("Trainer pid=2", "*** SIGSEGV received at time=1 ***") + DRIVER_DIES, "nccl_timeout"),
        # Shutting down goes wrong too.
        (
            traceback("TypeError: bad operand", function="<module>") + by("A pid=1", "Segmentation fault"),
            "user_code_error",
        ),
        (by("A pid=1", traceback("RuntimeError: odd") + traceback("AttributeError: no 'group'")), "unknown"),
        # A mention, a warning or a handled exception comes before the real thing.
        ("Checkpoint /ckpt/state.pt does not exist.\n" + traceback("AttributeError: no 'init'"), "user_code_error"),
        ("WARNING: No module named 'flash_attn'\n" + TIMEOUT, "nccl_timeout"),
        ("Failed to import triton: No module named 'triton'\n" + DRIVER_DIES, "unknown"),
        (DISK + TIMEOUT, "nccl_timeout"),
        (DISK + DRIVER_DIES, "disk_full"),
        (DISK + steps(1) + DRIVER_DIES, "unknown"),
        (by("A pid=1", "WARNING: bad answer, skipping\n" + traceback("IndexError: x")) + TIMEOUT, "nccl_timeout"),
        (by("A pid=1", "CUDA out of memory, retrying with half") + steps(1) + TIMEOUT, "nccl_timeout"),
        (by("A pid=1", traceback("ZeroDivisionError: x")) + by("B pid=2", traceback(OOM)), "cuda_oom"),
        ("WARNING: Connection refused, retrying\n" + traceback(OOM), "cuda_oom"),
        # A routine notice does not excuse the traceback after it.
        (by("A pid=1", "WARNING: Falling back to eager\n" + traceback("ImportError: x")) + TIMEOUT, "import_error"),
        # An asynchronous trainer takes one more step on what it has.
        (by("A pid=1", traceback(OOM)) + steps(5) + TIMEOUT + DRIVER_DIES, "cuda_oom"),
        (by("A pid=1", traceback("TypeError: x")) + steps(5, 6) + DRIVER_DIES, "user_code_error"),
        # Ray's CLI repeats the last lines, and Ray's summaries of repeats come late.
        (by("A pid=1", traceback(OOM)) + FAILED + steps(1, 2, 3, 4, 5), "cuda_oom"),
        (steps(1) + traceback(OOM) + "(T pid=1) step 2: loss 0.1 [repeated 7x across cluster]\n", "cuda_oom"),
        # A real error behind or inside something that looks like a sample.
        (by("A pid=1", "[prompt] hello\n[response] hi\n" + traceback(OOM)), "cuda_oom"),
        ("Sample 1: " + "word " * 30 + "\n" + OOM, "cuda_oom"),
        (traceback("IndexError: list index out of range", code='text.split("<answer>")[1]'), "user_code_error"),
        (traceback("ValueError: no </answer> in <think>", "/job/reward.py"), "user_code_error"),
        (
            "Training:  10%|#   | 1/10 [00:01<00:09]\rTraining:  20%|##  | 2/10 [00:02<00:08]" + traceback(OOM),
            "cuda_oom",
        ),
        ("Traceback (most recent call last):\n", "unknown"),
    ],
)
def test_the_first_cause_is_told_from_what_surrounds_it(log, cause):
    assert diagnose(log).cause == cause


@pytest.mark.parametrize(
    "log",
    [
        "",
        by("A pid=1", f"[prompt] Why?\n{QUOTED}[response] Use less.\n[score] 1.0"),
        by("A pid=1", f"Response: I see\n```\n{QUOTED}```\nso lower the batch."),
        by("A pid=1", "<think>\nIt says\nRuntimeError: CUDA error: device-side assert triggered\nso I check."),
        by("A pid=1", "[response] I get\nNo space left on device\nStep 2: free some space"),
        f"[2026-01-01 10:00:00] x.py:1 - First rollout sample: [{QUOTED!r}]\n",
        f"Sample 12 is this long text, which goes on for a while and then quotes {OOM}\n",
        '{"id": 1, "response": "Segmentation fault (core dumped) means a bad pointer"}\n',
        "  check_for_nan_in_loss_and_grad ........ True\n+ echo 'CUDA out of memory'\n 'truncation': 'error',\n",
        "step 3 | loss 0.2 | error_rate 0.0 | oom_retries 0 | nan_count 0 | value_explained_variance nan\n",
        "2026-01-01 10:00:00,100 - sandbox - INFO - finished with ZeroDivisionError: division by zero\n",
        "[2026-01-01 10:00:00] [WARNING] [x.py:1:f] Connection refused\n",
        "2026-01-01 10:00:00.100 | WARNING  | pkg.mod:run:12 - Address already in use\n",
        "Health check: Connection refused\nThe server is fired up and ready to roll!\n",
        "Port 30000 is already in use, trying another\n",
        "Exception ignored in: <function Pool.__del__ at 0x7f>\n" + traceback("AttributeError: no 'x'"),
        by("A pid=1", "WARNING: the tool failed, continuing\n" + traceback("ConnectionRefusedError: [Errno 111]")),
        traceback("KeyboardInterrupt"),
        'Timeout (0:01:00)!\nThread 0x7f (most recent call first):\n  File "/job/x.py", line 3 in wait\n',
        by("A pid=1", "*** SIGSEGV received at time=1 ***") + "Job 'raysubmit_1' succeeded\n",
        "Training finished.\n(raylet) A worker died or was killed while executing a task\n",
        "(autoscaler +5s) Error: No available node types can fulfill it\n(autoscaler +2m) Resized to 16 CPUs\n",
        "step 1: loss nan\n" + steps(2),
        "relax: error: the reward failed on 8 of 8 samples\n" + steps(1),
        traceback(OOM) + FAILED + "Job 'raysubmit_2' submitted successfully\n",
    ],
)
def test_healthy_logs_are_not_flagged_even_with_no_step_after_the_scare(log):
    assert diagnose(log).as_dict() == {
        "cause": "none",
        "line": None,
        "line_number": None,
        "actor": None,
        "context": [],
        "advice": None,
        "retryable": False,
    }


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["/job/mine/train.py"], "user_code_error"),
        (["/job/mine/train.py", "/job/verl/workers/actor.py"], "bad_config"),
        (["/job/slime/train.py"], "bad_config"),
        (["/job/verl/workers/actor.py", "/job/verl/mine/hook.py"], "user_code_error"),
        (["/job/verl/workers/actor.py", "/env/site-packages/transformers/x.py"], "version_mismatch"),
        (["/job/verl/workers/actor.py", "/job/hook.py", "/env/site-packages/transformers/x.py"], "user_code_error"),
        (["/tmp/ray/session_1/_ray_pkg_1/hook.py", "/usr/lib/python3.12/re/__init__.py"], "user_code_error"),
    ],
)
def test_an_exception_is_the_users_only_if_their_code_led_to_it(files, cause):
    frames = "".join(f'  File "{file}", line 7, in run\n' for file in files)
    assert diagnose(f"Traceback (most recent call last):\n{frames}TypeError: not iterable\n").cause == cause


@pytest.mark.parametrize(
    ("done", "ending", "cause"),
    [
        (20, "Job 'raysubmit_1' succeeded\n", "ended_early"),
        (20, "(T pid=1) wandb: Run summary:\n", "ended_early"),
        (20, "", "none"),
        (99, "Job 'raysubmit_1' succeeded\n", "none"),
        (20, "(T pid=1) Final validation metrics: {}\nJob 'raysubmit_1' succeeded\n", "none"),
        (20, traceback(OOM) + "(T pid=1) wandb: Run summary:\n", "cuda_oom"),
    ],
)
def test_a_job_that_winds_down_short_of_its_steps(done, ending, cause):
    bar = f"(T pid=1) Training Progress:  {done}%|##   | {done}/100 [10:00<40:00, 30.0s/it]\n"
    assert diagnose(steps(done), bar, ending).cause == cause


def test_an_unknown_failure_shows_its_first_fatal_line():
    diagnosis = diagnose(steps(1), by("A pid=1", traceback("sprockets.Jammed: cog 7")), TIMEOUT, DRIVER_DIES)
    assert (diagnosis.cause, diagnosis.line, diagnosis.line_number) == (
        "unknown",
        "(A pid=1) sprockets.Jammed: cog 7",
        5,
    )


def test_what_the_caller_knows_of_the_job():
    triager = Triager()
    triager.feed((steps(1, 2) + NOISE).encode())
    assert (triager.step, triager.diagnosis().cause) == (2, "none")
    assert triager.diagnosis(failed=True).cause == "unknown"
    stalled = triager.diagnosis(stalled_for=90)
    assert (stalled.cause, stalled.line_number) == ("stalled", 3)
    assert "90 s, after step 2" in stalled.advice
    triager.feed(
        b"(autoscaler +1m) Warning: The following resource request cannot be scheduled right now: {'GPU': 8}\n"
    )
    assert triager.diagnosis(stalled_for=90).cause == "insufficient_resources"


def test_the_status_message_names_a_cause_that_the_log_lacks():
    triager = Triager()
    triager.feed(steps(1).encode())
    triager.end("FAILED", "Job entrypoint command failed with exit code -9")
    assert (triager.diagnosis().cause, triager.diagnosis().line_number) == ("host_oom", None)


@pytest.mark.parametrize("name", ["01.log", "11.log", "47.log"])
def test_chunking_encodings_and_questions_on_the_way_change_nothing(name):
    data = (CORPUS / name).read_bytes()
    expected, triager = triage([data]), Triager()
    for start in range(0, len(data), 37):
        triager.feed(data[start : start + 37])
        triager.diagnosis()
    assert triager.diagnosis() == expected
    assert triage([data.replace(b"\n", b"\r\n")]) == expected
    assert triage([data.rstrip()]) == expected
    assert triage(bytes([byte]) for byte in data.decode().encode("utf-8-sig")) == expected


def test_invalid_bytes_and_control_codes_do_not_reach_the_diagnosis():
    diagnosis = triage([b"\xff\x00\n\x1b]0;title\x07OSError: \xc3 No space left on device\x1b[2J\n"])
    assert (diagnosis.line, diagnosis.line_number) == ("OSError: \ufffd No space left on device", 2)


@pytest.mark.parametrize("stepping", [False, True])
def test_skimming_a_large_log_keeps_the_verdict_and_the_line_number(stepping):
    fault = by("A pid=1", traceback(OOM))
    filler = "".join(NOISE * 500 + steps(n) * stepping for n in range(120))
    lines = filler.count("\n")
    diagnosis = diagnose(filler, fault, NOISE * 40_000, DRIVER_DIES)
    assert (diagnosis.cause, diagnosis.line_number) == ("cuda_oom", lines + 4)
    assert diagnose(fault, filler).cause == ("none" if stepping else "cuda_oom")


def test_a_huge_line_takes_little_memory_and_keeps_its_end():
    chunks = [b"first\n", *[b"x" * (1 << 20)] * 100, b" OSError: [Errno 28] No space left on device\n"]
    tracemalloc.start()
    diagnosis = triage(chunks)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (diagnosis.cause, diagnosis.line_number) == ("disk_full", 2)
    assert len(diagnosis.line) < 2100
    assert peak < 20e6


@pytest.mark.parametrize(
    ("line", "step"),
    [
        ("step 2", 2),
        ("step 12/100  reward 0.31  loss 0.02", 12),
        ("\x1b[36m(TaskRunner pid=1)\x1b[0m step:7 - actor/pg_loss:0.1\n", 7),
        ("(Actor pid=1) [2026-01-01 10:00:00] model.py:649 - step 0: {'train/loss': 0.1}", 0),
        (" [2026-01-01 10:00:00] iteration       12/     200 | lm loss: 1.2E+00 |", 12),
        ("(PPOTrainer pid=1) INFO 01-01 10:00:00 ppo_trainer.py:9] ✨ Global step 3: {'reward': 0.4}", 3),
        ("Step 1: compute the loss = 5 from the two numbers", None),
        ("First rollout sample: ['step 1 is easy'], reward: 1", None),
        ("RuntimeError: loss 3.0 diverged at step 4", None),
        ("step 4 failed", None),
        ("relax: error: at step 4 the loss 1e9 is too large", None),
        (" loading distributed checkpoint from /ckpt at iteration 30", None),
        ("timing_s/step:63.0 - reward:1", None),
    ],
)
def test_the_step_in_a_line(line, step):
    assert step_in(parse(line.rstrip("\r\n").rpartition("\r")[2])) == step
