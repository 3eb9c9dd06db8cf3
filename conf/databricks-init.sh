#!/bin/sh
# A cluster's init script: installs the wheel that SPARKINFER_WHEEL names, and the requirements that an
# ML runtime may lack. Without --no-deps, pip would put another Spark over the runtime's own.
set -eu
/databricks/python/bin/pip install --no-deps "$SPARKINFER_WHEEL" "ctranslate2>=4.6" "sentencex>=1.0"
/databricks/python/bin/pip install "jinja2>=3.1.6" "langcodes>=3.4" "linkify-it-py>=2.0" "llguidance>=1.9" "markdown-it-py>=2.2" \
    "numba>=0.59" "phonenumbers>=8.13" "python-stdnum>=1.19"
