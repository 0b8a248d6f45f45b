#!/usr/bin/env bash
#SBATCH --job-name=relax
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --output=relax-%j.log
#
# Forms a Ray cluster on the allocation and runs a run script on it. Submit from a checkout that every node sees:
#   MODEL_DIR=/shared/models DATA_DIR=/shared/data EXP_DIR=/shared/runs \
#     sbatch scripts/training/hpc/slurm.sh scripts/training/text/run-qwen3-32B-32xgpu.sh [ARGUMENTS]
set -euo pipefail

# Slurm runs a copy of this file, so its own path says nothing about the checkout.
entrypoint=scripts/entrypoint/spmd-multinode.sh
if [[ $# == 0 || ! -f $entrypoint || -z ${SLURM_JOB_NODELIST:-} ]]; then
  echo "usage, from the root of a checkout: sbatch scripts/training/hpc/slurm.sh RUN_SCRIPT [ARGUMENTS]" >&2
  exit 2
fi

# srun hands the environment to every node. Unless the user has a token, this job gets one of its own.
if [[ -z ${RAY_AUTH_TOKEN:-}${RAY_AUTH_TOKEN_PATH:-} && ! -s ~/.ray/auth_token ]]; then
  { set +x; } 2>/dev/null
  RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
  export RAY_AUTH_TOKEN
fi

# The entrypoint finds the head, the count and each node's rank in Slurm's variables. Left-over ones would mislead it.
unset MASTER_ADDR RAY_ADDRESS
exec srun --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_ON_NODE:-1}" --kill-on-bad-exit=1 bash "$entrypoint" "$@"
