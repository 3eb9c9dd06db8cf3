"""Spark's Python daemon, with the slow imports done once, before it forks.

Spark drops a worker after each failed or unfinished task, and the tests cause many. Workers on a cluster, and those
of spark-submit, still start as users' do.
"""

import gc
import sys

if __name__ == "__main__":
    # The archives of pyspark have no bytecode, and are read again at every task. The installed package is the same.
    sys.path[:] = [path for path in sys.path if not path.endswith((".zip", ".jar"))]

    import pandas  # noqa: F401
    import pyarrow  # noqa: F401
    import torch  # noqa: F401
    from pyspark import daemon, worker  # noqa: F401

    gc.freeze()
    daemon.manager()
