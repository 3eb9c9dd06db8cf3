"""Times rivals in turns, so that a noisy machine slows them all alike."""

import time
from statistics import median


def seconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def in_turns(rivals, rounds=3):
    """The median rows a second of each rival: a function, and a list of rows for each round."""
    rates = {name: [] for name in rivals}
    for turn in range(rounds):
        for name, (function, inputs) in rivals.items():
            rates[name].append(len(inputs[turn]) / seconds(function, inputs[turn]))
    return {name: median(values) for name, values in rates.items()}


def fastest(candidates, rows):
    """The key of the candidate that is quickest on these rows, once warm."""
    times = {}
    for key, function in candidates.items():
        function(rows[: max(len(rows) // 4, 1)])
        times[key] = seconds(function, rows)
    return min(times, key=times.get)


def report(title, rates, unit="rows/s"):
    """The first rate is ours, and is compared with each of the others."""
    print(f"\n{title}")
    ours = next(iter(rates.values()))
    for name, rate in rates.items():
        print(f"  {name:<44}{rate:>12,.1f} {unit}   ours is {ours / rate:5.2f}x", flush=True)
