"""Machines to run the entrypoints on: this one with a home of its own, or network namespaces."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
ENTRYPOINTS = ROOT / "scripts" / "entrypoint"
CPU_SCRIPT = ROOT / "scripts" / "training" / "text" / "run-smollm2-135M-cpu.sh"
STAND_INS = Path(__file__).with_name("stand_ins.py")

# Arguments for the CPU script that make a step take a moment.
SMALL = ["--rollout-batch-size", "2", "--n-samples-per-prompt", "2", "--eval-interval", "0", "--skip-eval-before-train"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)
    return result


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def announced(stdout):
    """The job id and the log's path that a submission printed."""
    lines = stdout.splitlines()
    (index,) = [i for i, line in enumerate(lines) if line.startswith("JOB_ID=")]
    return lines[index].removeprefix("JOB_ID="), Path(lines[index + 1])


def without_rays_line(log):
    """Ray names a job's command after it has started the job, so that line may stand among the job's own."""
    return re.sub(rb"Running entrypoint .*\n", b"", log)


def facts(log, seconds=180):
    """What a stand-in job has reported about itself, once it has."""
    line = until(lambda: [line for line in log.read_text().splitlines(True) if line.startswith("FACTS ")], seconds)[0]
    return json.loads(line.removeprefix("FACTS "))


class Host:
    """A shell with a clean environment, its own home, and a working directory."""

    def __init__(self, folder, prefix=(), **variables):
        self.home, self.cwd, self.prefix = folder / "home", folder / "work", list(prefix)
        self.home.mkdir(parents=True)
        self.cwd.mkdir()
        self.variables = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "VIRTUAL_ENV": sys.prefix,
            "HOME": str(self.home),
            "HF_HUB_OFFLINE": "1",
            "LANG": "C.UTF-8",
            **variables,
        }

    def _options(self, variables):
        merged = {name: str(value) for name, value in (self.variables | variables).items() if value is not None}
        return {"env": merged, "cwd": self.cwd, "text": True, "errors": "replace", "stdin": subprocess.DEVNULL}

    def run(self, *command, status=0, **variables):
        words = [*self.prefix, *map(str, command)]
        done = subprocess.run(words, capture_output=True, timeout=400, **self._options(variables))
        assert status in (None, done.returncode), f"{words}: {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def start(self, *command, output, **variables):
        with output.open("w") as stream:
            words = [*self.prefix, *map(str, command)]
            return subprocess.Popen(words, stdout=stream, stderr=stream, **self._options(variables))

    def script(self, name, text):
        (self.cwd / name).write_text(text)
        return self.cwd / name


def namespaces_refused():
    """Why namespaces cannot be used here; None if they can."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"needs {', '.join(missing)}"
    trial = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "ip", "link", "add", "type", "veth"]
    done = subprocess.run(trial, capture_output=True, text=True)
    return f"network namespaces are not allowed here: {done.stderr.strip()}" if done.returncode else None


class Network:
    """Hosts at 10.77.0.N on a bridge that leads nowhere, each with its own processes, name and `private` folder."""

    def __init__(self, folder):
        self.folder = folder
        self.private = Path(tempfile.mkdtemp(prefix="rx", dir="/tmp"))  # Short, since Ray keeps sockets in it.
        self.holders = []
        self.small_disk = folder / "small-disk"  # Every host shares it, and it holds 256 kB.
        self.small_disk.mkdir()
        self.switch = self._namespaces()
        setup = (
            f"ip link add switch type bridge; ip link set switch up; mount -t tmpfs -o size=256k none {self.small_disk}"
        )
        self._shell(self.switch, setup, ("--net", "--mount", "--pid"))

    def _namespaces(self, *prefix):
        # Bash, as the first process, collects orphans as a machine's init would.
        flags = ["--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        holder = subprocess.Popen(
            [*prefix, "unshare", *flags, "bash", "-c", "echo; sleep inf; exit"], stdout=subprocess.PIPE
        )
        self.holders.append(holder)
        holder.stdout.readline()
        return psutil.Process(holder.pid).children()[0].pid

    def _shell(self, pid, text, spaces=("--net",)):
        subprocess.run(["nsenter", "-t", str(pid), *spaces, "sh", "-ec", text], check=True)

    def host(self, name, number, **variables):
        pid = self._namespaces("nsenter", "-t", str(self.switch), "--mount")
        spaces = ("--net", "--uts", "--pid", "--mount")
        link = f"ip link add port{number} type veth peer name eth0 netns {pid}"
        self._shell(self.switch, f"{link}; ip link set port{number} master switch up")
        self._shell(
            pid,
            f"ip link set lo up; ip addr add 10.77.0.{number}/24 dev eth0; ip link set eth0 up; hostname {name}\n"
            f"mount -t tmpfs none {self.private}\n"
            f"printf '127.0.0.1 localhost\\n10.77.0.1 pod-0.relax.svc\\n' > {self.private}/hosts\n"
            f"echo 'hosts: files' > {self.private}/nsswitch\n"
            f"mount --bind {self.private}/hosts /etc/hosts; mount --bind {self.private}/nsswitch /etc/nsswitch.conf",
            spaces,
        )
        prefix = ["nsenter", "-t", str(pid), *spaces, "env", "-C", str(self.folder / name / "work")]
        host = Host(self.folder / name, prefix, RAY_TMPDIR=self.private, **variables)
        host.processes = lambda: [
            process
            for process in psutil.process_iter(["name"])  # Into `.info`: by the time it is asked, it may have ended.
            if alive(process.pid) and _pid_space(process.pid) == _pid_space(pid)
        ]
        return host

    def close(self):
        for holder in self.holders:
            holder.kill()
            holder.communicate()
        self.private.rmdir()


def _pid_space(pid):
    try:
        return Path(f"/proc/{pid}/ns/pid").readlink()
    except OSError:
        return None
