"""Carries the workers' counters back to the driver."""

from typing import Any

from pyspark import AccumulatorParam

from sparkinfer.runner.counters import Counters
from sparkinfer.spark.session import active_context


class _Sum(AccumulatorParam[Counters]):
    def zero(self, value: Counters) -> Counters:
        return Counters()

    def addInPlace(self, value1: Counters, value2: Counters) -> Counters:
        return value1 + value2


class Meter:
    def __init__(self) -> None:
        self._accumulator: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """A UDF may be made before its session, but is pickled only once there is one."""
        context = active_context()
        if self._accumulator is None and context is not None:
            self._accumulator = context.accumulator(Counters(), _Sum())
        return vars(self)

    def add(self, counters: Counters) -> None:
        if self._accumulator is not None:
            self._accumulator.add(counters)

    def total(self) -> Counters:
        return Counters() if self._accumulator is None else self._accumulator.value
