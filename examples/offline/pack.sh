#!/bin/sh
# Packs Python, this package, its requirements and a model into one folder, for a cluster with no internet.
# Run it on a connected machine of the cluster's system and architecture, with conda and conda-pack.
set -eu
usage="usage: pack.sh BUNDLE [MODEL]"
bundle=${1:?$usage}
model=${2:-google-t5/t5-base}
source=$(cd "$(dirname "$0")/../.." && pwd)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$bundle"

# Unlike a virtual environment, a conda one holds the interpreter, so the nodes need no Python of their own.
conda create --yes --prefix "$scratch/environment" --override-channels --channel conda-forge python=3.12 pip
"$scratch/environment/bin/python" -m pip install "$source" nvidia-cublas-cu12
"$scratch/environment/bin/sparkinfer" prepare "$model" "$bundle/model"
conda-pack --prefix "$scratch/environment" --output "$bundle/environment.tar.gz"
