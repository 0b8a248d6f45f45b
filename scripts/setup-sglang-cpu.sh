#!/usr/bin/env bash
# Makes .venv-sglang, in which a real SGLang server runs on the CPU. `--rollout-backend sglang` finds it there.
# It is an environment of its own because SGLang pins transformers, and needs a torchvision that breaks it elsewhere.
#
# Usage: scripts/setup-sglang-cpu.sh      (PYTHON names the interpreter to build on; default python3)
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv-sglang
requirements=$root/scripts/sglang-cpu-requirements.txt
python=${PYTHON:-python3}

refuse() {
    echo "setup-sglang-cpu.sh: $1" >&2
    exit 2
}

if [[ ${1:-} == -h || ${1:-} == --help ]]; then
    sed -n '2,5s/^# \{0,1\}//p' "${BASH_SOURCE[0]}"
    exit 0
fi
[[ $# -eq 0 ]] || refuse "takes no arguments."
[[ $(uname -sm) == "Linux x86_64" ]] ||
    refuse "SGLang's wheel runs on a CPU only under x86-64 Linux. Here, use --rollout-backend torch."

stamp=$({ echo "$root" && cat "$requirements" "${BASH_SOURCE[0]}"; } | cksum)
if [[ -x $venv/bin/python && $(cat "$venv/relax-stamp" 2>/dev/null) == "$stamp" ]]; then
    echo "$venv is up to date." >&2
    exit 0
fi

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    refuse "$python is not Python 3.11 or later. Name one that is in PYTHON."
"$python" -m venv "$venv"
# pip follows its own configuration to a CPU build of torch, where there is one. uv is faster for all the rest.
"$venv/bin/python" -m pip install --quiet --no-compile uv==0.13.15 torch==2.13.0
"$venv/bin/uv" pip install --quiet --system-certs --python "$venv/bin/python" --no-deps --requirements "$requirements"

# This proves the install, and compiles just the modules that a server loads, which halves its start.
env -u PYTHONDONTWRITEBYTECODE SGLANG_USE_CPU_ENGINE=1 CUDA_VISIBLE_DEVICES='' "$venv/bin/python" -W ignore -c '
import logging, runpy, sys
logging.disable(logging.WARNING)
runpy.run_path(sys.argv[1], run_name="__mp_main__")
import sglang.srt.entrypoints.http_server, sglang.srt.models.registry
' "$root/relax/backends/sglang/launch.py"

echo "$stamp" >"$venv/relax-stamp"
echo "$venv is ready." >&2
