# GPU executors for Spark on Kubernetes. This image has not been built or run.
# From the repository's root:  docker build -f conf/Dockerfile -t sparkinfer-gpu .
ARG SPARK_VERSION=4.0.1
FROM spark:${SPARK_VERSION}-scala2.13-java21-python3-ubuntu
ARG SPARK_VERSION
# The driver needs the same minor version.
ARG PYTHON_VERSION=3.12

USER root
# The base image's own Python is older than 3.11.
RUN pip install --no-cache-dir uv \
    && UV_PYTHON_INSTALL_DIR=/opt/python uv venv --no-cache --seed --python ${PYTHON_VERSION} /opt/venv

# CUDA's libraries come as wheels. CTranslate2 loads cuBLAS 12, whichever CUDA torch brings.
COPY setup.cfg pyproject.toml README.md LICENSE /tmp/source/
COPY sparkinfer /tmp/source/sparkinfer
RUN /opt/venv/bin/pip install --no-cache-dir "/tmp/source[tensorrt]" pyspark==${SPARK_VERSION} nvidia-cublas-cu12 \
    && rm -r /tmp/source

COPY --chmod=755 conf/find-gpus.sh /opt/sparkinfer/
COPY examples /opt/sparkinfer/examples

# NVIDIA's container runtime mounts the node's driver and nvidia-smi.
# The spark user has no home folder to keep a cache in.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PATH=/opt/venv/bin:$PATH \
    PYSPARK_PYTHON=/opt/venv/bin/python \
    HF_HOME=/opt/spark/work-dir/huggingface
USER spark
