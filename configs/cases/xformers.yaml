# Is xformers slower than SDPA?
plugins: [heads_first.py]

parts:
  gpt2:
    model: gpt2
    data: {batch_size: 16, seq_len: 1024}
    precision: 16-mixed
    compile: inductor
    memory_limit: 24GiB
    sweep:
      model.preset: [small, medium]
      attention: [sdpa, xformers]
    on_cpu:
      model: {preset: tiny}
      data: {batch_size: 2, seq_len: 128}
      precision: 32-true
      compile: eager
  operator:
    op: {heads: 128, head_dim: 256}
    data: {batch_size: 32, seq_len: 512}
    precision: 32-true
    sweep:
      attention: [sdpa, xformers, xformers_heads_first]
    on_cpu:
      op: {heads: 4, head_dim: 32}
      data: {batch_size: 2, seq_len: 64}
