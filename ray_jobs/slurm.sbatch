#!/usr/bin/env bash
# Runs a sweep on the GPUs of one Slurm node, with no network. From the root of the clone:
#
#   make install-vllm && .venv-vllm/bin/metaphor download ray_jobs/paper.yaml     # on a login node
#   sbatch ray_jobs/slurm.sbatch ray_jobs/paper.yaml                              # takes the arguments of `metaphor run`
#
# Submit it again to resume. For more nodes, submit a job for each --model, all with the same --out.

#SBATCH --job-name=metaphor
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=200G
#SBATCH --time=04:00:00
#SBATCH --requeue

set -euo pipefail
export HF_HUB_OFFLINE=1
unset RAY_ADDRESS
# With `exec`, Slurm waits for metaphor itself, which writes its predictions when the time limit's SIGTERM comes.
exec "${METAPHOR_PYTHON:-.venv-vllm/bin/python}" -m ray_jobs.evaluate "$@" --fixed-cluster
