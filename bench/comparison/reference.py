"""A workload on disk: the model, two inputs and eager's outputs. Every engine starts from these same bytes."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

# Of the largest value in eager's output.
TOLERANCE = 1e-4
# Random weights make more of a rounding than trained ones do. These only tell a result from garbage.
TOLERANCES = {"": TOLERANCE, "bfloat16": 0.1, "int8": 0.5}


def error_of(output: Any, eager_output: Any, tolerance: float = TOLERANCE) -> float:
    """The largest error as a share of the largest value. Raises where it is above the tolerance."""
    actual, expected = np.asarray(output), np.asarray(eager_output)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise ValueError(f"it gave {actual.dtype}{actual.shape} where eager gives {expected.dtype}{expected.shape}")
    error = float(np.abs(actual - expected).max() / np.abs(expected).max())
    if not error <= tolerance:
        raise ValueError(f"its output differs from eager's by {error:.1e} of the largest value")
    return error


@dataclasses.dataclass(frozen=True)
class Facts:
    gflop: float
    weight_bytes: int
    # What a call must read and write: its input, its output and the weights other than embedding tables.
    traffic_bytes: int
    # The modules that unpickling the model imports.
    imports: list[str]


@dataclasses.dataclass(frozen=True)
class Reference:
    folder: Path

    def exists(self) -> bool:
        return (self.folder / "facts.json").exists()

    def facts(self) -> Facts:
        return Facts(**json.loads((self.folder / "facts.json").read_text()))

    def model(self) -> Any:
        import torch

        return torch.load(self.folder / "model.pt", weights_only=False)

    def input(self, index: int) -> Any:
        """Engines trace and export with input 0, so input 1 shows whether they kept any of its values."""
        return np.load(self.folder / f"input{index}.npy")

    def check(self, index: int, output: Any, precision: str) -> float:
        return error_of(output, np.load(self.folder / f"output{index}.npy"), TOLERANCES[precision])

    def write(self, name: str, batch_scale: int) -> None:
        import torch

        from .. import workloads

        workload = workloads.find(name)
        model, (example,) = workload.build(batch_scale)
        self.folder.mkdir(parents=True, exist_ok=True)
        torch.save(model, self.folder / "model.pt")
        outputs = []
        for index, tensor in enumerate((example, workload.make_input(batch_scale, seed=2))):
            with torch.no_grad():
                outputs.append(model(tensor))
            np.save(self.folder / f"input{index}.npy", tensor.numpy())
            np.save(self.folder / f"output{index}.npy", outputs[-1].numpy())
        if not (outputs[0] - outputs[1]).abs().max() > 10 * TOLERANCE * outputs[0].abs().max():
            raise ValueError(f"the output of {name} hardly depends on its input, so a wrong result would pass")

        weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        tables = sum(part.weight.nbytes for part in model.modules() if isinstance(part, torch.nn.Embedding))
        facts = Facts(
            gflop=workload.gflop * batch_scale,
            weight_bytes=weights,
            traffic_bytes=weights - tables + example.nbytes + outputs[0].nbytes,
            imports=sorted({type(part).__module__ for part in model.modules()}),
        )
        (self.folder / "facts.json").write_text(json.dumps(dataclasses.asdict(facts)))
