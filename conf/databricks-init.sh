#!/bin/sh
# A cluster's init script: installs the wheel that SPARKINFER_WHEEL names, and the two requirements that the
# ML runtimes lack. Without --no-deps, pip would put another Spark over the runtime's own.
set -eu
/databricks/python/bin/pip install --no-deps "$SPARKINFER_WHEEL" "ctranslate2>=4.6" "sentencex>=1.0"
