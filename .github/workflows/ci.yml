name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    name: ${{ matrix.parts }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # A CUDA build of torch takes several GB, so no job has two. .ci/run explains the parts.
        include:
          - { parts: lint install test, python: "3.11", build: cpu }
          - { parts: oldest, python: "3.10", build: cpu }
          - { parts: test-all gpu-newest, python: "3.11", build: cuda }
          - { parts: gpu-old, python: "3.11", build: cuda }
    container:
      image: python:${{ matrix.python }}-bookworm
      # The Slurm test bed makes network namespaces. The tests look for leftover processes, and one
      # listens on ::1.
      options: --privileged --init --shm-size=4g --sysctl net.ipv6.conf.all.disable_ipv6=0
    env:
      PIP_EXTRA_INDEX_URL: ${{ matrix.build == 'cpu' && 'https://download.pytorch.org/whl/cpu' || '' }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # tests/released runs the released commit
      # The checkout belongs to the runner's user, and the container runs as root.
      - run: git config --global --add safe.directory '*'
      - run: .ci/run ${{ matrix.parts }}
