#!/bin/bash
# One config split over four GPUs. Merge afterwards with: attnbench report runs/gpt2-shard-*
#SBATCH --array=1-4
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --time=00:30:00

exec attnbench run gpt2 --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" --out "runs/gpt2-shard-$SLURM_ARRAY_TASK_ID"
