#!/usr/bin/env bash
# Usage: [GPUS=8] tools/slurm_train.sh PARTITION JOB_NAME CONFIG WORK_DIR [options of gzoo train]
# One node. A job that is pre-empted and started again continues from its last checkpoint.
set -euo pipefail
: "${4:?usage: $0 PARTITION JOB_NAME CONFIG WORK_DIR [options]}"
GPUS=${GPUS:-8}
read -ra srun_args <<< "${SRUN_ARGS:-}"
exec srun --partition "$1" --job-name "$2" --nodes 1 --ntasks 1 --gres "gpu:$GPUS" \
  --cpus-per-task "$((GPUS * ${CPUS_PER_GPU:-4}))" "${srun_args[@]}" \
  "$(dirname "$0")/dist_train.sh" "$3" "$GPUS" --work-dir "$4" --resume "${@:5}"
