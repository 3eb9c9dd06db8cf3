"""What passes between the driver and the workers besides rows: files one way, counters the other."""

import logging
from collections.abc import Mapping
from typing import Any

from pyspark import AccumulatorParam

from sparkinfer.errors import SparkInferError
from sparkinfer.logs import log
from sparkinfer.models.cache import Entry
from sparkinfer.runner.counters import Counters
from sparkinfer.spark import delivery
from sparkinfer.spark.session import active_context, active_session, is_connect, share_interpreter


class _Sum(AccumulatorParam[Counters]):
    def zero(self, value: Counters) -> Counters:
        return Counters()

    def addInPlace(self, value1: Counters, value2: Counters) -> Counters:
        return value1 + value2


class DriverChannel:
    def __init__(self, files: Mapping[str, Entry]) -> None:
        self._files = files
        self._accumulator: Any = None
        self._context: Any = None
        self._log_level = logging.WARNING

    def __getstate__(self) -> dict[str, Any]:
        """Sends the files and makes the accumulator. A UDF may be older than its session, but every use pickles it."""
        session = active_session()
        if session is not None:
            share_interpreter()
            delivery.send(session, self._files)
            if not is_connect(session) and self._context is not active_context():
                self._context = active_context()
                self._accumulator = self._context.accumulator(self.total(), _Sum())
        return vars(self) | {"_context": None, "_log_level": log.getEffectiveLevel()}

    def open(self) -> dict[str, Entry]:
        """On a worker: takes on the driver's log level, and gives the files on this node."""
        log.setLevel(self._log_level)
        if self._log_level < logging.WARNING and not log.hasHandlers():
            log.addHandler(logging.StreamHandler())
        return {name: delivery.receive(entry) for name, entry in self._files.items()}

    def add(self, counters: Counters) -> None:
        if self._accumulator is not None:
            self._accumulator.add(counters)
        if log.isEnabledFor(logging.INFO):
            log.info("sparkinfer metrics: %s", "; ".join(f"{k} {v}" for k, v in counters.cells().items()))

    def total(self) -> Counters:
        if self._accumulator is not None:
            return self._accumulator.value  # type: ignore[no-any-return]
        if (session := active_session()) and is_connect(session):
            raise SparkInferError(
                "Spark Connect has no accumulators, so the counts cannot reach this process. Run "
                "logging.getLogger('sparkinfer').setLevel('INFO') before using the UDF, and read them in the "
                "executors' logs; or count failures and cuts in the result with on_error='report'."
            )
        return Counters()
