"""The environment in which a run script is read: its commands record a job, and harm and fetch nothing."""

import os
import shlex
import sys
from pathlib import Path

import relax

CAPTURE_VARIABLE = "RELAX_CAPTURE_COMMAND"
"""Names the file in which `relax submit` and `relax train` write their command, as a JSON list, instead of acting."""

# Run scripts often begin by ending every Python process, installing packages and downloading a model.
SKIPPED = """
    kill killall pkill rm sleep ssh sudo pdsh
    apt apt-get conda dnf mamba micromamba uv yum
    aria2c aws azcopy curl docker gcloud gsutil hadoop hdfs hf huggingface-cli modelscope rsync scp wandb wget
    accelerate deepspeed torchrun
"""
_REAL = 'PATH=$(printf %s "$PATH" | tr : "\\n" | grep -vxF "${0%/*}" | paste -sd: -)'
_PYTHON = f"""
    for word; do
        case $word in -m|-u|-B|-O|-OO) ;; *) break ;; esac
    done
    case $word in
        relax.entrypoints.train|verl.trainer.main_ppo|*/entrypoints/train.py)
            exec sh "${{0%/*}}/relax" submit -- python3 "$@" ;;
        train.py|*/train.py|train_async.py|*/train_async.py)
            case " $* " in *" --actor-num-"*) exec sh "${{0%/*}}/relax" submit -- python3 "$@" ;; esac ;;
    esac
    case ${{word##*/}} in
        pip|ensurepip|uv|sglang.*|vllm.*|torch.distributed.*|*download*|*convert*|*install*) exit 0 ;;
    esac
    # Any other program may compute a flag's value, so it runs, but with its downloads turned off.
    export HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1 PIP_NO_INDEX=1 UV_OFFLINE=1 no_proxy= NO_PROXY=
    export http_proxy=http://127.0.0.1:0 https_proxy=http://127.0.0.1:0
    {_REAL}
    exec "${{0##*/}}" "$@"
"""
_PIP = f"""
    case $1 in list|show|freeze) ;; *) exit 0 ;; esac
    export PIP_NO_INDEX=1 PIP_DISABLE_PIP_VERSION_CHECK=1
    {_REAL}
    exec "${{0##*/}}" "$@"
"""
_BODIES = dict.fromkeys(SKIPPED.split(), ":") | {
    "pip": _PIP,
    "pip3": _PIP,
    "python": _PYTHON,
    "python3": _PYTHON,
    "tee": "exec cat",
    "mkdir": f'{_REAL}\nmkdir "$@" || :',  # The job's folders may be on a disk that only its own machine has.
    "git": f"""
        for word; do
            case $word in clone|fetch|pull|push|submodule|lfs|checkout|reset|clean) exit 0 ;; esac
        done
        {_REAL}
        exec git "$@"
    """,
    "ray": f"""
        [ "$1 $2" = "job submit" ] || exit 0
        printf '%s\\0' "$@" > "${CAPTURE_VARIABLE}.ray"
        while [ $# -gt 0 ]; do
            case $1 in --) shift; break ;; python|python3) break ;; *) shift ;; esac
        done
        [ $# -eq 0 ] || exec sh "${{0%/*}}/relax" submit -- "$@"
    """,
    "relax": f"""
        [ "$1" = submit ] || [ "$1" = train ] || exit 0
        printf %s "$PWD" > "${CAPTURE_VARIABLE}.folder"
        export PYTHONPATH={shlex.quote(str(Path(relax.__file__).parents[1]))}
        exec {shlex.quote(sys.executable)} -P -m relax "$@"
    """,
}


def disarmed_environment(scratch: Path, moved: dict[str, Path]) -> dict[str, str]:
    """Each command is a function, which outlasts a change of PATH, and a program, for `exec`, `xargs` and the like.

    `moved` gives the files to source in place of some that are missing.
    """
    programs, prelude = scratch / "bin", scratch / "prelude"
    programs.mkdir()
    lines = [f"source {shlex.quote(own)}"] if (own := os.environ.get("BASH_ENV")) else []
    for name, body in _BODIES.items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o700)
        lines.append(f'{name}() {{ /bin/sh {shlex.quote(str(programs / name))} "$@"; }}')
    if moved:  # As a function, `source` hides the script's own arguments from the file, so it is one only if need be.
        cases = "".join(f"{shlex.quote(old)}) builtin source {shlex.quote(str(new))};; " for old, new in moved.items())
        lines += [f'{name}() {{ case $1 in {cases}*) builtin source "$@";; esac; }}' for name in ("source", ".")]
    prelude.write_text("\n".join(lines))
    path = [str(programs), str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
    from_an_entrypoint = {"RUNTIME_ENV_JSON": "{}", "RAY_ADDRESS": "127.0.0.1:6379"}
    return {
        **from_an_entrypoint,
        **dict.fromkeys(("MASTER_ADDR", "HOST_IP"), "127.0.0.1"),
        **os.environ,
        "RELAX_ENTRYPOINT_MODE": "local",  # So the script sources no entrypoint, which might start a cluster.
        CAPTURE_VARIABLE: str(scratch / "command"),
        "BASH_ENV": str(prelude),
        "PATH": os.pathsep.join(path),
    }
