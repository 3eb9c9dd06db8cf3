"""Runs a task over rows, without Spark: repeats, batches, failures, loaded models and counters."""
