# Do the verdicts hold on real hardware? No twin may be called faster or slower, and `delayed` must be slower.
model: {name: gpt2, layers: 2, heads: 32, width: 2048, vocab: 512}
data: {batch_size: 24, seq_len: 1024}
device: cuda
plugins: [twins.py]
measure: {seconds: 0.3}
sweep:
  attention: [twin_a, twin_b, twin_c, twin_d, twin_e, twin_f, twin_g, twin_h, twin_i, twin_j, twin_k, delayed]
