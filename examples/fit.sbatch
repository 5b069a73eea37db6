#!/bin/bash
# One model on two nodes of four GPUs. Submitted again, it goes on from its last checkpoint.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00

srun attnbench fit gpt2 attention=sdpa compile=inductor train.steps=100000 --out runs/gpt2-two-nodes
