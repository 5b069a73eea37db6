# From which length does linear attention win? 4 causal layers with 16 heads of 64, and about 24k tokens a batch.
model: {name: performer, preset: small}
data: {tokens_per_batch: 24k}
baseline: {model.feature_map: softmax, attention: sdpa}
on_cpu:
  model: {preset: tiny, layers: 1}
  data: {tokens_per_batch: 512}

parts:
  short:
    data: {seq_len: 1024}
    sweep:
      model.feature_map: [elu, favor]
      attention: [fast_transformers, fused_linear]
      pass: [forward, both]
      add: [{model.feature_map: softmax, attention: naive}, {model.feature_map: softmax, attention: sdpa}]
    on_cpu:
      data: {seq_len: 128}
      sweep: {attention: [linear_chunked], pass: [forward]}
  lengths:
    compile: inductor
    sweep:
      model.feature_map: [elu, favor]
      attention: [fused_linear]
      data.seq_len: [256, 1k, 4k, 16k]
      add: [{model.feature_map: softmax, attention: sdpa}, {model.feature_map: softmax, attention: flash_attn_4}]
    on_cpu:
      compile: eager
      sweep:
        model.feature_map: [elu]
        attention: [linear_chunked]
        data.seq_len: [32, 512]
        add: [{model.feature_map: softmax, attention: sdpa}]
