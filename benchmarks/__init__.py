"""Measurements of speed, memory and quality. docs/performance.md has the commands and the figures."""

import os

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    ORT_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    SPARK_LOCAL_IP="127.0.0.1",
)
