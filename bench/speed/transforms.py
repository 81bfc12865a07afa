"""Compares compiled and eager image transforms that draw random numbers. It exits with 1 where kiln is the slower."""

import itertools
import random
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torchvision.transforms import v2

import kiln

from ..support import table, timing
from ..support.arguments import Parser

_SIZES = (32, 224)
_SECONDS = 1.0
_CALLS_IN_A_TURN = 4
# Enough for every branch to have been traced.
_FIRST_CALLS = 48

Transform = Callable[[Any], Any]


def _pipeline(*steps: Transform) -> Any:
    return v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.4])])


def _jitter(image: torch.Tensor, brightness: float, contrast: float, saturation: float) -> Any:
    image = v2.functional.adjust_contrast(v2.functional.adjust_brightness(image, brightness), contrast)
    return v2.functional.adjust_saturation(image, saturation)


def _with_fresh_floats(function: Callable[..., Any]) -> Transform:
    return lambda image: function(image, *(random.uniform(0.7, 1.3) for _ in range(3)))


def _cases(size: int) -> dict[str, tuple[Transform, Transform, Any]]:
    """Each is the compiled transform, the eager one and their input."""
    image = torch.randint(256, (3, size + size // 8, size + size // 8), dtype=torch.uint8)
    steps = [v2.RandomCrop(size), v2.RandomHorizontalFlip()]
    jitter = v2.ColorJitter(0.3, 0.3, 0.3, 0.1)
    pipelines = {
        "crop, flip": (_pipeline(*steps), image),
        "crop, flip, jitter": (_pipeline(*steps, jitter), image),
        "the same from PIL": (_pipeline(*steps, jitter, v2.PILToTensor()), v2.functional.to_pil_image(image)),
    }
    cases = {name: (kiln.compile(pipeline), pipeline, given) for name, (pipeline, given) in pipelines.items()}
    return cases | {
        "three fresh floats": (_with_fresh_floats(kiln.compile(_jitter)), _with_fresh_floats(_jitter), image)
    }


def _mean_seconds(fast: Transform, eager: Transform, given: object) -> tuple[float, float]:
    """A call's time depends on what it draws, so in each round both get the same seed. Gives the median round's."""

    def turn(transform: Transform, seed: int) -> float:
        torch.default_generator.manual_seed(seed)
        start = time.perf_counter()
        for _ in range(_CALLS_IN_A_TURN):
            transform(given)
        return (time.perf_counter() - start) / _CALLS_IN_A_TURN

    rounds: list[tuple[float, float]] = []
    deadline = time.perf_counter() + _SECONDS
    while time.perf_counter() < deadline:
        seed = len(rounds)
        times = {one: turn(one, seed) for one in ((fast, eager) if seed % 2 else (eager, fast))}
        rounds.append((times[fast], times[eager]))
    return sorted(rounds, key=lambda pair: pair[0] / pair[1])[len(rounds) // 2]


def main(parser: Parser) -> bool:
    parser.parse_args()
    warnings.simplefilter("ignore", kiln.FallbackWarning)
    timing.keep_freed_memory()
    rows = [["transform", "size", "threads", "kiln, us", "eager, us", "speed-up"]]
    is_slower = False
    for size in _SIZES:
        for (name, (fast, eager, given)), threads in itertools.product(_cases(size).items(), (1, 2)):
            torch.set_num_threads(threads)
            for _ in range(_FIRST_CALLS):
                fast(given)
            ours, theirs = _mean_seconds(fast, eager, given)
            times = [table.figure(seconds * 1e6) for seconds in (ours, theirs)]
            rows.append([name, str(size), str(threads), *times, f"{theirs / ours:.2f}x"])
            is_slower |= ours > theirs
    print(table.markdown(rows))
    return is_slower
