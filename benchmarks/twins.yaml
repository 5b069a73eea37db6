# Do the verdicts hold on real hardware? No twin may be called faster or slower, and `delayed` must be.
model: {name: gpt2, preset: small}
data: {batch_size: 16, seq_len: 1024}
device: cuda
plugins: [twins.py]
measure: {seconds: 0.5}
sweep:
  attention: [twin_a, twin_b, twin_c, twin_d, twin_e, twin_f, twin_g, twin_h, twin_i, twin_j, twin_k, delayed]
