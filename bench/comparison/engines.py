"""Each way to run a model, set up as its makers advise for the least latency.

An engine imports its libraries where it uses them, so that a process holds only its own.
"""

import dataclasses
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from ..support.settings import Settings
from .reference import Reference

Call = Callable[[Any], Any]


@dataclasses.dataclass
class Engine:
    """Eager PyTorch, and what the others share."""

    title: ClassVar[str] = "eager"
    # Imported before any clock starts. The last one's package gives the version.
    imports: ClassVar[tuple[str, ...]] = ("torch",)
    # Whether it is timed as `load` gives it, from a cached artefact, and not as `compile` does.
    is_cached: ClassVar[bool] = False
    # Whether `load` needs the model's classes.
    loads_model: ClassVar[bool] = False
    # Whether it lives in the peers' environment and takes NumPy arrays.
    is_foreign: ClassVar[bool] = False
    obeys_cpu_cap: ClassVar[bool] = True
    # Those of `Settings.precision` in which it is measured.
    precisions: ClassVar[tuple[str, ...]] = ("",)

    settings: Settings
    reference: Reference
    # For its artefacts.
    folder: Path

    def compile(self, model: Any, example: Any) -> Call:
        """Goes from a model in memory to something that runs it. A cached engine leaves its artefact."""
        call: Call = model
        return call

    def load(self) -> Call:
        """Goes from the artefact to something that runs it."""
        raise NotImplementedError(f"{self.title} has no artefact")

    def finish(self, call: Call, argument: Any) -> dict[str, Any]:
        """Runs after the timing, and gives what more the engine can tell, as fields of its result."""
        return {}


class Autocast(Engine):
    title = "eager, autocast"
    precisions = ("bfloat16",)

    def compile(self, model: Any, example: Any) -> Call:
        import torch

        # It is never left, so its casts of the weights stay cached.
        torch.autocast("cpu", torch.bfloat16).__enter__()
        return lambda tensor: model(tensor).to(torch.float32)


class Kiln(Engine):
    title = "kiln"
    precisions = ("", "bfloat16", "int8")
    imports = ("torch", "kiln")

    def compile(self, model: Any, example: Any) -> Call:
        import kiln

        call: Call = kiln.compile(
            model, strict=True, frozen_weights=self.settings.frozen_weights, precision=self.settings.precision or None
        )
        return call

    def load(self) -> Call:
        import kiln

        call: Call = kiln.load(self.folder / "model.pt")
        return call

    def finish(self, call: Call, argument: Any) -> dict[str, Any]:
        import kiln

        report = kiln.explain(call)
        if report.fallback_calls or not report.compiled_calls:
            raise RuntimeError(f"calls were not compiled: {report.fallback_reasons}")
        kiln.save(call, self.folder / "model.pt")
        profile = kiln.profile(call, argument)
        return {"generated_share": profile.generated_share, "profile": str(profile)}


class TorchScript(Engine):
    title = "TorchScript"
    is_cached = True

    def compile(self, model: Any, example: Any) -> Call:
        import torch

        torch.jit.save(torch.jit.freeze(_trace(model, example)), self.folder / "model.pt")
        return self.load()

    def load(self) -> Call:
        import torch

        call: Call = torch.jit.load(self.folder / "model.pt")
        return call


class TorchCompile(Engine):
    """Its artefact is Inductor's cache, which the process's environment puts in `folder`."""

    title = "torch.compile"
    imports = ("torch._dynamo", "torch._inductor.compile_fx")
    is_cached = loads_model = True
    obeys_cpu_cap = False
    inductor_options: ClassVar[dict[str, bool]] = {}

    def compile(self, model: Any, example: Any) -> Call:
        import torch

        # Dynamo reads `freezing` too, so the `options` argument would come too late.
        for name, value in self.inductor_options.items():
            setattr(torch._inductor.config, name, value)
        call: Call = torch.compile(model, dynamic=False)
        return call

    def load(self) -> Call:
        return self.compile(self.reference.model(), None)


class TunedTorchCompile(TorchCompile):
    title = "torch.compile, tuned"
    inductor_options: ClassVar[dict[str, bool]] = {"freezing": True, "cpp_wrapper": True, "max_autotune": True}


class AotInductor(Engine):
    title = "AOTInductor"
    imports = ("torch._inductor.codecache", "torch._inductor.package")
    is_cached = True
    obeys_cpu_cap = False

    def compile(self, model: Any, example: Any) -> Call:
        import torch

        torch._inductor.config.freezing = True
        program = torch.export.export(model, (example,))
        torch._inductor.aoti_compile_and_package(program, package_path=str(self.folder / "model.pt2"))
        return self.load()

    def load(self) -> Call:
        import torch

        call: Call = torch._inductor.aoti_load_package(str(self.folder / "model.pt2"))
        return call


class OnnxRuntime(Engine):
    title = "ONNX Runtime"
    imports = ("onnxruntime",)
    precisions = ("", "int8")
    is_cached = is_foreign = True
    obeys_cpu_cap = False

    def compile(self, model: Any, example: Any) -> Call:
        import torch

        torch.onnx.export(model, (example,), self.folder / "model.onnx", input_names=["input"], dynamo=True)
        if self.settings.precision:
            self._quantize()
        return self.load()

    def _quantize(self) -> None:
        """Its makers advise calibration for convolutions, and dynamic scales for the rest."""
        import onnx
        from onnxruntime import quantization

        path = self.folder / "model.onnx"
        graph = onnx.load(path)
        # The quantizer infers the shapes again, and stumbles over the exporter's.
        del graph.graph.value_info[:]
        if sum(node.op_type == "Conv" for node in graph.graph.node) > 1:
            samples = iter({"input": self.reference.input(index)} for index in range(2))
            reader = types.SimpleNamespace(get_next=lambda: next(samples, None))
            quantization.quantize_static(
                graph, path, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
            )
        else:
            quantization.quantize_dynamic(graph, path, op_types_to_quantize=["MatMul", "LSTM"], per_channel=True)

    def load(self) -> Call:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.settings.threads
        run = onnxruntime.InferenceSession(self.folder / "model.onnx", options, ["CPUExecutionProvider"]).run
        return lambda array: run(None, {"input": array})[0]


class OpenVino(Engine):
    title = "OpenVINO"
    imports = ("openvino",)
    precisions: ClassVar[tuple[str, ...]] = ("", "bfloat16", "int8")
    is_cached = is_foreign = True
    obeys_cpu_cap = False

    def compile(self, model: Any, example: Any) -> Call:
        import openvino

        converted = openvino.convert_model(_trace(model, example), example_input=(example,), input=[example.shape])
        if self.settings.precision == "int8":
            converted = self._quantized(converted)
        openvino.save_model(converted, self.folder / "model.xml", compress_to_fp16=False)
        return self.load()

    def _quantized(self, converted: Any) -> Any:
        import nncf

        attends = any(op.get_type_name() == "ScaledDotProductAttention" for op in converted.get_ops())
        samples = nncf.Dataset([self.reference.input(index) for index in range(2)])
        return nncf.quantize(
            converted, samples, subset_size=2, model_type=nncf.ModelType.TRANSFORMER if attends else None
        )

    def load(self) -> Call:
        import openvino

        config = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.settings.threads,
        }
        # It chooses bfloat16 where the CPU has it, which also suits what int8 leaves over.
        if self.settings.precision != "int8":
            config["INFERENCE_PRECISION_HINT"] = "bf16" if self.settings.precision else "f32"
        infer = openvino.Core().compile_model(self.folder / "model.xml", "CPU", config).create_infer_request().infer
        return lambda array: infer(array, share_inputs=True, share_outputs=True)[0]


def _trace(model: Any, example: Any) -> Any:
    import torch

    try:
        return torch.jit.trace(model, (example,), check_trace=False)
    except RuntimeError:
        # The tracer fails on `vmap`, with which transformers builds a causal mask. Exporting turns that into plain ops.
        plain = torch.export.export(model, (example,)).run_decompositions({}).module(check_guards=False)
        return torch.jit.trace(plain, (example,), check_trace=False).eval()


ENGINES: dict[str, type[Engine]] = {
    "kiln": Kiln,
    "eager": Engine,
    "autocast": Autocast,
    "torchscript": TorchScript,
    "compile": TorchCompile,
    "tuned": TunedTorchCompile,
    "aoti": AotInductor,
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
}
