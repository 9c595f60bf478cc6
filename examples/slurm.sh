#!/bin/bash
#SBATCH --job-name=rollick
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Starts Ray on the job's nodes, and passes its arguments to `rollick train`. Submit it with
# Rollick's environment active. That and `--out` must be on a disk that every node sees:
#
#   sbatch examples/slurm.sh appo sim.py:make --steps 1e9 --set max_workers=128 --out night
#
# Two minutes before the time limit, the run saves and the job goes back into the queue.
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export RAY_AUTH_TOKEN RAY_ADDRESS=auto
export RAY_TMPDIR=/tmp/rollick-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}

# Returns once this node's Ray is up. With --block, Ray stays a child, and so ends with the job.
# `ray start` fails if its agents take over 15 seconds to load, as they can from a shared disk.
# The next attempt finds their files cached.
start_ray() {
  trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
  for attempt in 1 2 3; do
    ray start "$@" --disable-usage-stats --block &
    while kill -0 $! 2>/dev/null; do
      [[ -e $RAY_TMPDIR/ray/ray_current_cluster ]] && return
      sleep 1
    done
    echo "Ray did not start on $(hostname), in attempt $attempt of 3." >&2
  done
  return 1
}

# This script runs on the job's first node, which becomes the head.
start_ray --head --port=6379 --dashboard-host=127.0.0.1
others=$((SLURM_JOB_NUM_NODES - 1))
if ((others)); then
  srun --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" --cpu-bind=none \
    bash -c "$(declare -f start_ray); start_ray --address=$(hostname):6379 && wait" &
fi

python - "$SLURM_JOB_NUM_NODES" <<'PYTHON'
import sys, time, ray

ray.init()
deadline = time.monotonic() + 600
while (joined := sum(node["Alive"] for node in ray.nodes())) < int(sys.argv[1]):
    if time.monotonic() > deadline:
        sys.exit(f"Only {joined} of {sys.argv[1]} nodes joined Ray in ten minutes.")
    time.sleep(1)
PYTHON

rollick train "$@" --resume &
driver=$!

save_and_requeue() {
  kill -TERM $driver
  wait $driver || scontrol requeue "$SLURM_JOB_ID" # unless the run has just ended by itself
  exit
}
trap save_and_requeue USR1
wait $driver
