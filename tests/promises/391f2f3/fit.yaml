device: cpu
model: {name: gpt2, layers: 1, heads: 1, width: 4, vocab: 16, dropout: 0.1}
data: {batch_size: 2, seq_len: 16, batching: packed}
train: {steps: 6, lr: 0.01, validate_every: 3, validation_batches: 1, checkpoint_every: 4}
