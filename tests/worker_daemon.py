"""Spark's Python daemon, with the slow imports done once, before it forks.

Spark drops a worker after each failed or unfinished task, and the tests cause many. Workers on a cluster, and those
of spark-submit, still start as users' do.
"""

import gc
import sys

if __name__ == "__main__":
    # The archives of pyspark have no bytecode, and are read again at every task. The installed package is the same.
    sys.path[:] = [path for path in sys.path if not path.endswith((".zip", ".jar"))]

    from numba.core.registry import cpu_target
    from pyspark import daemon, worker  # noqa: F401

    # Each worker would compile these from the archive that the driver sends. test_cluster's workers still do.
    import sparkinfer.backends.packed.decoder.model
    import sparkinfer.backends.packed.encoder
    import sparkinfer.spark.model_udf  # noqa: F401

    cpu_target.target_context.refresh()  # Numba does this before it reads its first compiled function.
    gc.freeze()
    daemon.manager()
