#!/bin/bash
# Build the CPU image, and check in it that a stopped run resumes to the same bits: under an unknown user id,
# on a read-only root, with 64 MB of /dev/shm and no network.
# Without a Docker engine this needs buildah, podman and runc. STAND_IN_BASE=1 then builds the base from Debian's
# packages (with mmdebstrap), for machines that reach no image registry.
set -euo pipefail
cd "$(dirname "$0")/.."
image=localhost/tunecrate:image-test
name=tunecrate-image-test-$$
work=$(mktemp -d)

stand_in_base() {
    buildah inspect --type image localhost/tunecrate-stand-in >/dev/null 2>&1 && return
    local sources=(/etc/apt/sources.list.d/debian.sources) container
    [ -f "${sources[0]}" ] || sources=()
    mmdebstrap --quiet --variant=apt --include=ca-certificates,python3-venv bookworm "$work/base.tar" "${sources[@]}"
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$work/base.tar" /
    buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --quiet --rm "$container" localhost/tunecrate-stand-in
}

if docker info >/dev/null 2>&1; then
    engine=(docker)
    options=()
    docker build --build-arg FLAVOR=cpu --tag "$image" .
else
    engine=(podman --runtime runc)
    # Unlike Docker, podman would add a writable /tmp and a passwd entry.
    options=(--pull never --read-only-tmpfs=false --passwd=false --ulimit nofile=4096:4096 --ulimit nproc=4096:4096)
    # Older buildah picks the stages to build from the given arguments alone, without their defaults.
    build=(--isolation chroot --network host --format docker --build-arg FLAVOR=cpu --build-arg FLASH_ATTN=off --tag "$image")
    if [ -n "${STAND_IN_BASE:-}" ]; then
        stand_in_base
        build+=(--pull-never --build-arg BASE=localhost/tunecrate-stand-in)
    fi
    for variable in PIP_CERT PIP_FIND_LINKS; do
        if [ -n "${!variable:-}" ]; then
            build+=(--volume "${!variable}:${!variable}:ro" --build-arg "$variable=${!variable}")
        fi
    done
    buildah build "${build[@]}" .
fi

options+=(--user 4242:4242 --read-only --network none --shm-size 64m --env OMP_NUM_THREADS=1 --volume "$work/cache:/cache")
volumes=(--volume "$work/data:/data:ro" --volume "$work/outputs:/outputs")
run() { "${engine[@]}" run "${options[@]}" "$@"; }
fail() { echo "image-test: $*" >&2 && exit 1; }
clean_up() {
    "${engine[@]}" rm --force "$name" >/dev/null 2>&1 || true
    # Only the container's user may remove what it wrote.
    run --rm --volume "$work:/mnt" --entrypoint sh "$image" -c 'rm -rf /mnt/*/* 2>/dev/null' || true
    rm -rf "$work"
}
trap clean_up EXIT
chmod 755 "$work"
mkdir -m 777 "$work/data" "$work/cache" "$work/outputs"
install -m 644 benchmarks/tiny.py "$work/data/tiny.py"
run --rm --volume "$work/data:/data" --env TMPDIR=/cache --entrypoint python "$image" /data/tiny.py /data

train=("$image" lora --model /data/model --data chats.jsonl --max_steps 200 --lora_dropout 0.1 --logging_steps 25)
run --rm "${volumes[@]}" "${train[@]}" --output_dir unbroken

run --detach --name "$name" "${volumes[@]}" "${train[@]}" >/dev/null
for _ in $(seq 1200); do
    [ -s "$work/outputs/lora/metrics.jsonl" ] && break
    sleep 0.1
done
"${engine[@]}" stop --time 60 "$name" >/dev/null
code=$("${engine[@]}" inspect --format '{{.State.ExitCode}}' "$name")
"${engine[@]}" logs "$name"
[ "$code" = 75 ] || fail "the stopped container exited $code, not 75"
compgen -G "$work/outputs/lora/checkpoints/step-*" >/dev/null || fail "the stop saved no checkpoint"

run --rm "${volumes[@]}" "${train[@]}"
cmp "$work"/outputs/{lora,unbroken}/model/adapter_model.safetensors || fail "the resumed run ended on other bits"

run --rm "${volumes[@]}" "$image" sft --model /data/model --data chats.jsonl --max_steps 2 --nproc 2 --report_to tensorboard
run --rm "${volumes[@]}" --entrypoint python "$image" -c 'import tunecrate; assert tunecrate.doctor(checks="none").ok'

# The export's check wants answers that are text and end, and a tiny model learns only the simplest.
for word in red boat tree stone; do echo "{\"instruction\": \"$word\", \"output\": \"yes\"}"; done >"$work/data/yes.jsonl"
chmod 644 "$work/data/yes.jsonl"
run --rm "${volumes[@]}" "$image" sft --model /data/letters --data yes.jsonl --max_steps 40 --learning_rate 1e-2 --output_dir agreeable
run --rm "${volumes[@]}" "$image" export agreeable --data yes.jsonl
[ -s "$work/outputs/agreeable-q8_0/model.gguf" ] || fail "export wrote no GGUF"

refused() {
    local expected=$1 code=0
    shift
    run --rm "$@" >"$work/refusal" 2>&1 || code=$?
    if [ "$code" != 2 ] || ! grep -q -e "$expected" "$work/refusal"; then
        fail "expected exit 2 and '$expected', got $code: $(cat "$work/refusal")"
    fi
}
refused "Can't write to /outputs" --volume "$work/data:/data:ro" --volume "$work/outputs:/outputs:ro" "${train[@]}" --output_dir /outputs/new
refused "--gpus all" "${volumes[@]}" "$image" sft --recipe gemma
echo "image-test: stopped with exit 75, resumed, and ended on the unbroken run's bits."
