#!/bin/sh
# spark-submit in client mode, with the driver and the executors on the environment that pack.sh made.
set -eu
bundle=$(cd "${1:?usage: submit.sh BUNDLE [the arguments of spark-submit]}" && pwd)
shift

# Spark unpacks the archive for each executor, but not for a driver in client mode.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
tar -xzf "$bundle/environment.tar.gz" -C "$scratch"

HF_HUB_OFFLINE=1 PYSPARK_DRIVER_PYTHON="$scratch/bin/python" PYSPARK_PYTHON=./environment/bin/python \
    spark-submit --archives "$bundle/environment.tar.gz#environment" "$@"
