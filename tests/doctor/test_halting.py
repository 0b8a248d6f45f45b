import json
import re
from pathlib import Path

from relax.record import Run
from tests.forked import relax
from tests.runtime.jobs import Job

REWARD = f"{Path(__file__).with_name('rewards.py')}:breaks_after_ten_steps"


def test_a_run_halts_and_names_a_checkpoint_that_pruning_would_have_taken(tiny_model, tmp_path):
    flags = "--num-rollout 60 --doctor-halt --save-interval 2 --keep-checkpoints 1 --in-process"
    with Job(tiny_model, tmp_path, flags).start("--custom-rm-path", REWARD) as job:
        job.finish(status=1)
    assert 11 < len(job.steps()) <= 26
    assert Run.open(job.run_dir).status == "halted"

    (halt,) = job.events("halt")
    checkpoint = Path(halt["checkpoint"])
    assert 6 <= int(checkpoint.name.removeprefix("step-")) <= 10
    assert (checkpoint / "model" / "model.safetensors").is_file()
    assert str(checkpoint) in job.log.splitlines()[-1]

    assert f"critical {halt['signature_id']} (steps 11 to" in job.log
    assert "Doctor's findings" in job.log and "Traceback" not in job.log
    assert len(re.findall(r"(?im)^.*step\s+[0-9]", job.log)) == len(job.steps())

    afterwards = relax("doctor", job.run_dir, "--json")
    assert afterwards.returncode == 1
    found = {f["signature_id"]: (f["severity"], f["first_step"]) for f in json.loads(afterwards.stdout)}
    assert found[halt["signature_id"]] == ("critical", 11)
