#!/bin/sh
# Spark's GPU discovery script. Prints {"name": "gpu", "addresses": ["0", "1"]}.
set -euf

# nvidia-smi lists every GPU, even those that CUDA_VISIBLE_DEVICES hides from this process.
if [ -n "${CUDA_VISIBLE_DEVICES+set}" ]; then
    gpus=$(echo "$CUDA_VISIBLE_DEVICES" | tr , ' ')
elif ! gpus=$(nvidia-smi --query-gpu=index --format=csv,noheader); then
    echo "nvidia-smi failed, so no GPU can be found. Check the NVIDIA driver. $gpus" >&2
    exit 1
fi

addresses=
for gpu in $gpus; do
    case $gpu in
        [0-9]* | GPU-* | MIG-*) addresses="${addresses:+$addresses, }\"$gpu\"" ;;
        *) break ;; # CUDA too stops at the first entry that names no GPU, such as -1.
    esac
done
echo "{\"name\": \"gpu\", \"addresses\": [$addresses]}"
