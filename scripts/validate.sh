#!/bin/bash
# Check the workflows, shell scripts, Compose file and Kubernetes manifests.
# Needs actionlint, shellcheck, docker-compose and kustomize; conda-forge has all four.
set -euo pipefail
cd "$(dirname "$0")/.."

actionlint .github/workflows/*.yml
shellcheck .ci/run scripts/*.sh deploy/slurm.sbatch
docker-compose config --quiet

rendered=$(mktemp --suffix .yaml)
trap 'rm -f "$rendered"' EXIT
for overlay in deploy/*/; do
    kustomize build "$overlay" >"$rendered"
    .venv/bin/kubernetes-validate --strict --quiet "$rendered"
done
echo "Workflows, scripts, Compose file and manifests are valid."
