# Two centres, each with its own limit and a prologue that is run as it is written.
north:
  scheduler: slurm
  resources: {time: "24:00:00"}
  setup: |
    if command -v module >/dev/null; then
      module purge
      module load cuda gcc
    fi
    export NCCL_IB_SL=1 NCCL_IB_TIMEOUT=22
    export HF_HUB_OFFLINE=1
    hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
    echo "north: ${#hosts[@]} nodes, this is $SLURMD_NODENAME"
south:
  scheduler: slurm
  resources: {time: "3-00:00:00"}
  setup: |
    export NCCL_IB_RETRY_CNT=13 CUDA_DEVICE_MAX_CONNECTIONS=1
    export HF_HUB_OFFLINE=1
