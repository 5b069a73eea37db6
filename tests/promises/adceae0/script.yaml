device: cpu
script: {command: [python, train.py, "{ctx}"], may_write: [logs]}
vars: {ctx: 32}
env: {OMP_NUM_THREADS: 1}
sweep:
  attention: [naive]
measure: {trials: 3, seconds: 0.01, min_steps: 2}
