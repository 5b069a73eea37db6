extends: quickstart
plugins: [own_backend.py]
sweep:
  attention: [sdpa, naive, in_slices]
