"""Times calls within one process."""

import ctypes
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """By default glibc returns large blocks to the system, and engines that allocate on each call pay page faults."""
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def seconds_of(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    result = call(*arguments)
    seconds = time.perf_counter() - start
    del result  # Freeing it is no part of the call.
    return seconds


def time_round(call: Callable[[Any], object], argument: object, seconds: float) -> list[float]:
    """The seconds of each call, once the caches and the threads are warm again."""
    _time_calls(call, argument, seconds / 4, fewest=1)
    return _time_calls(call, argument, seconds, fewest=2)


def take_turns(
    calls: Mapping[str, Callable[[Any], object]], argument: object, rounds: int, seconds: float
) -> dict[str, float]:
    """Each call's seconds, as the median of its rounds. It is fair only to calls that share a thread pool."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(statistics.median(time_round(call, argument, seconds)))
    return {name: statistics.median(each) for name, each in times.items()}


def _time_calls(call: Callable[[Any], object], argument: object, seconds: float, fewest: int) -> list[float]:
    clock = time.perf_counter
    times: list[float] = []
    deadline = clock() + seconds
    while len(times) < fewest or clock() < deadline:
        start = clock()
        call(argument)
        times.append(clock() - start)
    return times
