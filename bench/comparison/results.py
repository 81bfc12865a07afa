"""What a run found."""

import dataclasses
import json
import statistics

from ..support.machine import Limits
from ..support.settings import Settings
from .reference import Facts


@dataclasses.dataclass
class EngineResult:
    """None stands for what was not measured."""

    version: str = ""
    failure: str | None = None
    # The largest difference from eager, as a share of eager's largest value.
    error: float | None = None
    # The median of each round.
    round_ms: list[float] = dataclasses.field(default_factory=list)
    # From a model in memory to its first result, with nothing of it in any cache.
    cold_seconds: float | None = None
    cold_is_from_earlier_run: bool = False
    # From a saved artefact or a warm cache to the first result, in a new process, imports aside.
    restart_seconds: float | None = None
    # The part of kiln's restart that each phase of compiling took.
    restart_phases: dict[str, float] | None = None
    # Resident, above the imports, the weights included.
    peak_memory_mb: float | None = None
    # kiln's share of time in generated code, and its steps.
    generated_share: float | None = None
    profile: str | None = None

    @property
    def median_ms(self) -> float:
        return statistics.median(self.round_ms)

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles of the rounds, as a share of their median."""
        lower, median, upper = statistics.quantiles(self.round_ms, method="inclusive")
        return (upper - lower) / 2 / median


@dataclasses.dataclass
class WorkloadResult:
    name: str
    facts: Facts
    engines: dict[str, EngineResult]

    def medians(self) -> dict[str, float]:
        """Of the engines that did not fail."""
        return {name: result.median_ms for name, result in self.engines.items() if result.failure is None}

    def lead(self) -> tuple[str, float] | None:
        """The fastest other engine, and kiln's speed as a multiple of its."""
        others = self.medians()
        kiln = others.pop("kiln", None)
        if kiln is None or not others:
            return None
        fastest = min(others, key=others.__getitem__)
        return fastest, others[fastest] / kiln

    def fma_share(self, engine: str, limits: Limits | None) -> float | None:
        if limits is None or not self.facts.gflop:
            return None
        return self.facts.gflop / (self.engines[engine].median_ms / 1000) / limits.fma_gflops

    def bandwidth_share(self, engine: str, limits: Limits | None) -> float | None:
        """It passes 1 where the model stays in the caches."""
        if limits is None:
            return None
        return self.facts.traffic_bytes / 1e9 / (self.engines[engine].median_ms / 1000) / limits.read_gb_per_second


@dataclasses.dataclass
class Run:
    cpu: str
    settings: Settings
    limits: Limits | None = None
    workloads: list[WorkloadResult] = dataclasses.field(default_factory=list)

    def conditions(self) -> str:
        settings = self.settings
        parts = [
            self.cpu,
            "1 thread" if settings.threads == 1 else f"{settings.threads} threads",
            settings.precision or "float32",
            f"capped to {settings.cpu}" if settings.cpu else "",
            f"batch times {settings.batch_scale}" if settings.batch_scale != 1 else "",
            "weights in shared memory" if settings.shared_weights else "",
            "frozen_weights" if settings.frozen_weights else "",
        ]
        return ", ".join(filter(None, parts))

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        del fields["settings"]["cache"]
        for workload, workload_fields in zip(self.workloads, fields["workloads"], strict=True):
            del workload_fields["facts"]["imports"]
            workload_fields["fastest_peer"], workload_fields["kiln_speed_up"] = workload.lead() or (None, None)
            for engine, median in workload.medians().items():
                workload_fields["engines"][engine] |= {
                    "median_ms": median,
                    "spread": workload.engines[engine].spread,
                    "fma_share": workload.fma_share(engine, self.limits),
                    "bandwidth_share": workload.bandwidth_share(engine, self.limits),
                }
        return json.dumps(fields, indent=1) + "\n"
