# For pool.py: 24 models of one shape. The host holds two sets of weights; the card treats each entry as its own.
server:
  dummy_weights: true
  memory_utilization: 0.9
  cpu_num_slabs: 64
  cpu_slab_size_bytes: 134217728
models:
  - {name: m0, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 0}
  - {name: m1, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 1}
  - {name: m2, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 0}
  - {name: m3, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 1}
  - {name: m4, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 0}
  - {name: m5, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 1}
  - {name: m6, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 0}
  - {name: m7, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 1}
  - {name: m8, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 0}
  - {name: m9, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 1}
  - {name: m10, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 0}
  - {name: m11, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 1}
  - {name: m12, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 0}
  - {name: m13, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 1}
  - {name: m14, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 0}
  - {name: m15, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 1}
  - {name: m16, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 0}
  - {name: m17, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 1}
  - {name: m18, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 0}
  - {name: m19, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 1}
  - {name: m20, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 0}
  - {name: m21, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 1}
  - {name: m22, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 0}
  - {name: m23, path: /dev/shm/llama-3.1-8b, profile: llama-3.1-8b, seed: 1}
