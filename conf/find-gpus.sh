#!/bin/sh
# Spark's GPU discovery script. Prints {"name": "gpu", "addresses": ["0", "1"]}.
set -euf

# nvidia-smi lists every card, even those that CUDA_VISIBLE_DEVICES hides from this process.
if [ -n "${CUDA_VISIBLE_DEVICES+set}" ]; then
    cards=$(echo "$CUDA_VISIBLE_DEVICES" | tr , ' ')
elif ! cards=$(nvidia-smi --query-gpu=index --format=csv,noheader); then
    echo "nvidia-smi failed, so no GPU can be found. Check the NVIDIA driver. $cards" >&2
    exit 1
fi

addresses=
for card in $cards; do
    case $card in
        [0-9]* | GPU-* | MIG-*) addresses="${addresses:+$addresses, }\"$card\"" ;;
        *) break ;; # CUDA too stops at the first entry that names no card, such as -1.
    esac
done
echo "{\"name\": \"gpu\", \"addresses\": [$addresses]}"
