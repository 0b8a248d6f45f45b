import pytest

from relax.cli.main import main
from tests.logs.helpers import OOM, TIMEOUT, by, diagnose, traceback

STEP = "step 3/30 | reward 0.412 | length 9.0 | entropy 1.204 | grad 0.5 | 2.0 s | 54 s left\n"
USED_UP = "The run has used up its 0 restarts (--max-restarts)."
REWARD_FAILED = "the reward failed on 8 of the latest 8 samples, which is more than --rm-max-fault-share 0.5 allows."


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (f"{REWARD_FAILED} r.py:f raised KeyError: 'label'\n" + traceback("KeyError: 'label'"), "user_code_error"),
        (f"{REWARD_FAILED} r.py:f raised RuntimeError: boom\n" + traceback("RuntimeError: boom"), "user_code_error"),
        (
            "cannot use the reward r.py:f: importing r.py raised ModuleNotFoundError: No module named 'x'.",
            "import_error",
        ),
        (f"the trainer stalled: it took over 9 s (--stall-timeout) to train. {USED_UP}", "stalled"),
        ("sampling stalled: no group finished in 60 s (--stall-timeout). The engines' stacks are above.", "stalled"),
        (
            "engine 0 failed 4 times in one step: The SGLang server died there (signal 9). It wrote nothing.",
            "native_crash",
        ),
        (f"trainer rank 0 (pid 7 on 192.0.2.1) died: gone. {USED_UP}", "native_crash"),
        (f"the trainer failed to train: OutOfMemoryError: {OOM}", "cuda_oom"),
        ("the judge is down: its server at http://h/v1 could not be reached (tries: 4).", "unreachable_address"),
        ("the judge is down: no answer in 90 s (--stall-timeout).", "stalled"),
        ("the trainer failed to train: RuntimeError: odd", "unknown"),
        ("a checkpoint could not be saved in /r. The cause: [Errno 28] No space left on device", "disk_full"),
        ("the job asks for 16 GPUs (x), but the cluster has 8 on 1 node. Change --resource.", "insufficient_resources"),
        ("node 192.0.2.1 cannot see the model at /m. Put them on storage that every node mounts.", "missing_file"),
        ("the engine's log-probs are NaN under weight version 4: the model has diverged. Lower --lr.", "nan_loss"),
        ("/d/a.jsonl: all 9 prompts are over the limit of 8 tokens; the shortest has 20.", "context_overflow"),
    ],
)
def test_last_words(message, cause):
    assert diagnose(STEP, f"relax: error: {message}\n").cause == cause


@pytest.mark.parametrize(
    ("message", "cause", "command"),
    [
        (f"the trainer failed to train: OutOfMemoryError: {OOM}", "cuda_oom", "relax check --gpu-memory-gb N"),
        ("the job cannot fit a GPU of 80 GB, which has 79.2 GiB, in training:", "cuda_oom", "relax plan"),
        ("SGLang computed NaN logits with weight version 4.", "nan_loss", "relax explain RUN --step N"),
        ("halted by --doctor-halt. LOGPROB_DRIFT since step 9.", "doctor_halt", "relax explain RUN --gap"),
        ("the weights could not be sent to the engines: gone", "weight_sync_failed", "--weight-sync disk"),
        ("the last 64 groups were all dropped, so there is nothing to learn", "all_groups_filtered", "--max-filtered"),
        ("Ray did not start on this machine:", "ray_start_failed", "num_cpus"),
        ("sampling stalled: no group finished in 60 s (--stall-timeout).", "stalled", "relax stacks JOB"),
    ],
)
def test_the_advice_names_what_to_run(message, cause, command):
    diagnosis = diagnose(STEP, f"relax: error: {message}\n")
    assert diagnosis.cause == cause
    assert command in diagnosis.advice


@pytest.mark.parametrize("function", ["wait_for_lock", "raise_MemoryError"])
def test_a_stall_is_reported_by_the_line_that_names_its_culprit(function):
    line = (
        "relax: error: the trainer stalled: it took over 9 s (--stall-timeout) to train. The stacks show that rank 2 "
        f"is in `{function}` (stuck.py:3), while ranks 0 and 1 wait in all-reduce. {USED_UP}"
    )
    diagnosis = diagnose(STEP, TIMEOUT, line + "\n")
    assert (diagnosis.cause, diagnosis.line) == ("stalled", line)


def test_what_an_actor_said_outranks_what_the_driver_saw():
    log = by("Trainer pid=7", traceback(OOM)) + f"relax: error: trainer rank 0 died: gone. {USED_UP}\n"
    assert diagnose(log).cause == "cuda_oom"


def test_faults_that_the_run_outlives():
    for verb in ("Left out", "Gave the lowest reward to"):
        line = f"{verb} 1 of 8 samples: the reward r.py:f raised FileNotFoundError: x\n"
        assert diagnose(STEP, line).cause == "none"
    assert diagnose(STEP, "Skipped 1 of 2 updates: the gradient was not finite.\n").cause == "none"


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ('{"prompt": "a", "label": "b"}\n{"prompt": \n', [], "bad_data"),
        ('{"x": "a", "y": "b"}\n', ["--input-key", "question"], "bad_data"),
        (None, [], "missing_file"),
        ('{"prompt": "a"}\n', ["--limit", "-3"], "bad_config"),
        ('{"prompt": "a"}\n', ["--input-kye", "a"], "bad_config"),
    ],
)
def test_messages_that_a_command_really_prints(tmp_path, capsys, rows, flags, cause):
    file = tmp_path / "rows.jsonl"
    if rows:
        file.write_text(rows)
    assert main(["data", "show", str(file), *flags]) == 2
    assert diagnose(capsys.readouterr().err).cause == cause


@pytest.mark.parametrize("settings", ["lr: [1", "lrr: 1\nnum_rollout: x", "lr: 1\nlr: 2", "- lr"])
def test_a_refused_settings_file_is_not_taken_for_data(tmp_path, capsys, settings):
    (file := tmp_path / "job.yaml").write_text(settings)
    assert main(["check", str(file)]) == 2
    assert diagnose(capsys.readouterr().err).cause == "bad_config"
