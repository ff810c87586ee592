name: GPU tests

# Set the repository variable GPU_RUNNER to the label of a runner with an NVIDIA GPU and Docker.
# Pull requests don't start this: a stranger's code must not run on your GPU machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gpu:
    if: vars.GPU_RUNNER != ''
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 60
    env:
      # Compiling flash-attn takes hours. Set FLASH_ATTN=on only if the runner's Docker has that stage cached.
      FLASH_ATTN: ${{ vars.FLASH_ATTN || 'off' }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: docker build --target test --build-arg FLASH_ATTN --tag tunecrate:test .
      - name: Check the machine. Without a GPU this fails, where every test would skip
        run: docker run --rm --gpus all --network none --shm-size 2g --entrypoint python tunecrate:test entrypoint.py doctor
      - run: docker run --rm --gpus all --network none --shm-size 2g tunecrate:test -m gpu
