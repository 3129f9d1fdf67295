name: Tests
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      # torch's CPU build has the same version, sorts above the CUDA one, and is a tenth of the size.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles('nbs/book/tiny.py') }}
      - uses: actions/cache@v4
        with:
          # Triton files each kernel under a hash of its source and of the compiler, so an old entry is never used.
          path: ~/.triton/cache
          key: kernels-${{ hashFiles('constraints.txt', 'engine/**/*.py', 'nbs/book/ahead.py') }}
          restore-keys: kernels-
      - run: make test JOBS="$(nproc)"
      - run: make test-exercises JOBS="$(nproc)"
      - uses: quarto-dev/quarto-actions/setup@v2
      - run: make book && .venv/bin/python -m pytest -q tests/test_site.py
