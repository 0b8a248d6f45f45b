"""The runtime env of a job: its variables, and the folder that is uploaded with it."""

import fnmatch
import json
import logging
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from relax.errors import UsageError
from relax.jobs import network, ownership, processes
from relax.jobs.client import GRACE_VARIABLE
from relax.jobs.head import Node
from relax.masking import masked_output
from relax.process import without_proxy
from relax.record import layout

log = logging.getLogger(__name__)

# Tells which jobs a run script submitted, whether through `relax submit` or Ray's own command.
LAUNCH_VARIABLE = "RELAX_LAUNCH_ID"

FORWARDED = ("NCCL_*", "TORCH_NCCL_*", "GLOO_SOCKET_IFNAME", "HF_*", "RELAX_*", GRACE_VARIABLE)
# These describe the submitting side, or are Ray's to set.
NOT_FORWARDED = (
    "RELAX_ENTRYPOINT_MODE",
    "RELAX_FORWARD_ENV",
    "RELAX_ROOT",
    "RUNTIME_ENV_JSON",
    "RAY_ADDRESS",
    LAUNCH_VARIABLE,
    ownership.OWNER_VARIABLE,
)
_SECRET_NAME = re.compile(
    r"(^|_)(\w*TOKEN|\w*SECRET|\w*PASSWORD|PASSWD|PASS|PWD|PAT|\w*KEY|CREDENTIALS?|AUTH|AUTHORIZATION|COOKIE|DSN)(_|$)",
    re.IGNORECASE,
)
_HARMLESS_NAME = re.compile(r"_(PATH|FILE|DIR|MODE)$|^HF_HUB_DISABLE_|^NCCL_IB_PKEY$|^PWD$", re.IGNORECASE)

NOT_UPLOADED = (
    *(".git", ".venv*/", "__pycache__/", ".*_cache/", ".env", ".ray/"),
    *("/runs/", "/log/", "/wandb/", "/checkpoints/"),
    *("*.safetensors", "*.pt", "*.pth", "*.ckpt", "*.distcp", "*.gguf", "*model*.bin"),
)


def is_secret(name: str, value: str) -> bool:
    """Matches more names than a recording masks, since a withheld variable is reported and a leak would be silent."""
    return bool(_SECRET_NAME.search(name) and not _HARMLESS_NAME.search(name)) or masked_output(value) != value


def forwarded_variables(named: Iterable[str] = (), *, quiet: bool = False) -> dict[str, str]:
    """The variables to forward to a job. Secrets are left out, since anyone who can list jobs can read them."""
    patterns = [*FORWARDED, *named, *re.split(r"[\s,]+", os.environ.get("RELAX_FORWARD_ENV", ""))]
    if any("=" in pattern for pattern in patterns):
        raise UsageError("--env and RELAX_FORWARD_ENV take the names of exported variables, not NAME=VALUE.")
    chosen = {
        name: value
        for name, value in sorted(os.environ.items())
        if name not in NOT_FORWARDED and any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
    }
    withheld = [name for name, value in chosen.items() if is_secret(name, value)]
    if withheld and not quiet:
        log.warning("Not forwarded, as secret: %s. Set these where the nodes start.", ", ".join(withheld))
    return {name: value for name, value in chosen.items() if name not in withheld}


def master_address(nodes: Sequence[Node]) -> str:
    """A node that all the others can reach: one with GPUs if there is any, and the head if it qualifies."""
    reachable = [node for node in nodes if not network.is_loopback(node.ip)]
    return min(reachable or nodes, key=lambda node: (not node.gpus, not node.is_head, node.ip)).ip


def _environments_and_runs(root: Path) -> Iterator[str]:
    """Patterns for the folders that are virtual environments or run directories, whatever they are called."""
    for folder, children, files in os.walk(root):
        names = {*children, *files}
        is_run = layout.MANIFEST in names and not names.isdisjoint([layout.SETTINGS, *layout.JOURNALS])
        if Path(folder) != root and (is_run or "pyvenv.cfg" in names or "conda-meta" in names):
            yield "/" + re.sub(r"([\[\]*?\\])", r"\\\1", Path(folder).relative_to(root).as_posix()) + "/"
            children.clear()
        children[:] = [name for name in children if name not in (".git", "__pycache__")]


def _read_runtime_env_json() -> dict[str, Any]:
    try:
        given = json.loads(os.environ.get("RUNTIME_ENV_JSON", "").strip() or "{}")
    except json.JSONDecodeError as error:
        raise UsageError(f"RUNTIME_ENV_JSON is not JSON: {error}.") from None
    if not (isinstance(given, dict) and isinstance(given.get("env_vars", {}), dict)):
        raise UsageError('RUNTIME_ENV_JSON must be a JSON object, such as {"env_vars": {"NAME": "value"}}.')
    return given


def build(
    nodes: Sequence[Node], *, local: bool, new_launch: bool, working_dir: str | None = None, named: Iterable[str] = ()
) -> dict[str, Any]:
    """Returns RUNTIME_ENV_JSON, if set, plus the forwarded variables, the nodes' addresses and the working folder."""
    processes.number_from([GRACE_VARIABLE])  # Ray would only find it malformed when the job is being stopped.
    runtime_env = _read_runtime_env_json()
    variables = runtime_env["env_vars"] = dict(runtime_env.get("env_vars", {}))
    continued = LAUNCH_VARIABLE in variables and not new_launch
    if not continued:
        variables[LAUNCH_VARIABLE] = secrets.token_hex(8)
    variables |= forwarded_variables(named, quiet=continued and not named)
    variables.setdefault(GRACE_VARIABLE, "60")  # Ray's 3 s are too few to save a checkpoint in.
    variables["MASTER_ADDR"] = master_address(nodes)
    # Ray fills in ${NAME} on the node, so the node's own NO_PROXY entries are kept.
    exempt = ",".join([variables.get("no_proxy", ""), variables.get("NO_PROXY", ""), "${NO_PROXY}"])
    variables |= without_proxy([node.ip for node in nodes], also=exempt)
    if local:
        variables.setdefault("PATH", processes.path_with_our_python("${PATH}"))

    if folder := working_dir or os.environ.get("WORKING_DIR"):
        root = Path(folder).expanduser().resolve()
        if not root.is_dir():
            raise UsageError(f"the working directory to upload, {folder}, is not a folder.")
        excludes = [*NOT_UPLOADED, *_environments_and_runs(root), *runtime_env.get("excludes", [])]
        runtime_env |= {"working_dir": str(root), "excludes": list(dict.fromkeys(excludes))}
    return runtime_env
