"""The program of an SGLang server: `python launch.py FLAGS`, where that Python need not have Relax installed.

Its owner starts it as the leader of a process group, with a TMPDIR of its own, writes the API key to its standard
input, and keeps that pipe open for as long as the server should live.
"""

import contextlib
import importlib.util
import os
import re
import runpy
import shutil
import signal
import sys
import time
import warnings
from pathlib import Path

HERE = Path(__file__).resolve().parent


def die_with_owner() -> None:
    """Forks a watchdog that kills all the server's processes when the pipe closes, even if the owner gets kill -9."""
    leader = os.getpid()
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        # A second fork, since both Ray and SGLang kill their descendants as they exit.
        if os.fork() == 0:
            try:
                os.read(0, 1)
                tidy_up(leader)
            finally:
                # We are in the group ourselves, so its id cannot have been reused.
                os.killpg(leader, signal.SIGKILL)
    finally:
        os._exit(0)


def tidy_up(leader: int) -> None:
    leftovers = set()
    for pid in others_in_group(leader):
        with contextlib.suppress(OSError):
            leftovers.update(re.findall(r"/dev/shm/sglang_loads_\S+", Path(f"/proc/{pid}/maps").read_text()))
    with contextlib.suppress(ProcessLookupError):
        os.kill(leader, signal.SIGKILL)
    # Waits briefly, so that its workers exit and multiprocessing's tracker removes their semaphores.
    deadline = time.monotonic() + 2
    while others_in_group(leader) and time.monotonic() < deadline:
        time.sleep(0.05)
    for path in leftovers:
        Path(path).unlink(missing_ok=True)
    shutil.rmtree(os.environ["RELAX_SGLANG_FOLDER"], ignore_errors=True)


def others_in_group(leader: int) -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, group = stat.read_bytes().rpartition(b")")[2].split()[:3]
            if int(group) == leader and state != b"Z":
                found.append(int(stat.parent.name))
    return [pid for pid in found if pid != os.getpid()]


def prepare_interpreter() -> None:
    # Only Relax is made importable: the folder above it may hold other versions of torch and transformers.
    spec = importlib.util.spec_from_file_location("relax", HERE.parents[1] / "__init__.py")
    assert spec
    sys.modules["relax"] = importlib.util.module_from_spec(spec)
    warnings.filterwarnings("ignore", "ORJSONResponse is deprecated")
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != HERE]
    if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        importlib.import_module("relax.backends.sglang.cpu_shim")


def main() -> None:
    key = sys.stdin.readline().strip()
    die_with_owner()
    prepare_interpreter()
    # Added here, the key is in no process listing.
    sys.argv += [f"--api-key={key}", f"--admin-api-key={key}"]
    runpy.run_module("sglang.launch_server", run_name="__main__")


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # multiprocessing runs this file again in each of the server's processes.
    prepare_interpreter()
