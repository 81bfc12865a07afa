"""The models that generate, and what they are given."""

from typing import Any, NamedTuple

import torch


class Model(NamedTuple):
    name: str
    # The transformers class that loads it.
    loader: str
    engines: tuple[str, ...]
    prompts: tuple[int, ...] = (64,)

    @property
    def is_speech(self) -> bool:
        return self.loader == "AutoModelForSpeechSeq2Seq"

    def load(self) -> Any:
        import transformers

        return getattr(transformers, self.loader).from_pretrained(self.name, dtype=torch.float32).eval()


_TEXT = ("eager", "kiln", "kiln-c++", "ctranslate2")
MODELS = {
    "smollm2": Model("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", (*_TEXT, "llama.cpp"), (64, 1024)),
    "distilgpt2": Model("distilbert/distilgpt2", "AutoModelForCausalLM", _TEXT),
    "flan-t5-small": Model("google/flan-t5-small", "AutoModelForSeq2SeqLM", _TEXT),
    "whisper-tiny": Model("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", ("eager", "kiln", "ctranslate2")),
}


def prompt(length: int) -> list[int]:
    """bench/cpp/generate_tokens.cpp makes the same ids."""
    return [100 + position * 7919 % 20000 for position in range(length)]


def speech() -> torch.Tensor:
    """Features for thirty seconds of noise."""
    return torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))


def bytes_for_a_token(model: Any) -> int:
    """The weights that one step multiplies by."""
    decoder = model.get_decoder() if model.config.is_encoder_decoder else model
    matrices = {
        id(module.weight): module.weight.nbytes
        for module in (*decoder.modules(), model.get_output_embeddings())
        if getattr(module, "weight", None) is not None and not isinstance(module, torch.nn.Embedding)
    }
    return int(sum(matrices.values()))
