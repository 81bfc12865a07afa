"""One engine on one model. Every engine chooses greedily, and never the token that would stop it."""

import importlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..support.process import serve
from .models import MODELS, Model, bytes_for_a_token, prompt, speech

# It takes the prompt's length and the number of new tokens, and gives those.
type Generate = Callable[[int, int], list[int]]

_SPEECH_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
_LIBRARIES = {"eager": "transformers", "kiln": "kiln", "ctranslate2": "ctranslate2", "llama.cpp": "llama_cpp"}


def _through_transformers(model: Model, module: Any) -> Generate:
    features = {"input_features": speech(), "language": "en", "task": "transcribe"} if model.is_speech else None

    def generate(length: int, count: int) -> list[int]:
        ids = torch.tensor([prompt(length)])
        inputs = features or {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        tokens = module.generate(**inputs, max_new_tokens=count, min_new_tokens=count, do_sample=False)
        return list(tokens[0, -count:].tolist())

    return generate


def _through_ctranslate2(model: Model, folder: Path, threads: int, precision: str) -> Generate:
    import json

    import ctranslate2

    words = json.loads(next(folder.glob("*vocabulary.json")).read_text())
    numbers = {word: number for number, word in enumerate(words)}
    settings = {"compute_type": precision or "float32", "intra_threads": threads}
    if model.is_speech:
        whisper = ctranslate2.models.Whisper(str(folder), **settings)
        features = ctranslate2.StorageView.from_array(speech().numpy())
        never = [-1, numbers["<|endoftext|>"]]
        # It generates at most half of its max_length.
        return lambda _, count: whisper.generate(
            features, [_SPEECH_PROMPT], beam_size=1, max_length=max(2 * count, count + 4), suppress_tokens=never
        )[0].sequences_ids[0][:count]
    if model.loader == "AutoModelForSeq2SeqLM":
        translator = ctranslate2.Translator(str(folder), **settings)
        return lambda length, count: [
            numbers[word]
            for word in translator.translate_batch(
                [[words[one] for one in prompt(length)]],
                beam_size=1,
                min_decoding_length=count,
                max_decoding_length=count,
            )[0].hypotheses[0]
        ]
    generator = ctranslate2.Generator(str(folder), **settings)
    return lambda length, count: generator.generate_batch(
        [[words[one] for one in prompt(length)]], min_length=count, max_length=count, include_prompt_in_result=False
    )[0].sequences_ids[0]


def _through_llama_cpp(file: Path, threads: int) -> Generate:
    """It goes through the C interface, since the Python class spends milliseconds on each token."""
    import llama_cpp as llama
    import numpy

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 2048, threads, threads
    context = llama.llama_init_from_model(model, settings)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def generate(length: int, count: int) -> list[int]:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        pending, tokens = prompt(length), list[int]()
        for _ in range(count):
            ids = (llama.llama_token * len(pending))(*pending)
            if llama.llama_decode(context, llama.llama_batch_get_one(ids, len(pending))) != 0:
                raise RuntimeError("llama_decode failed")
            pending = [int(numpy.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,)).argmax())]
            tokens += pending
        return tokens

    return generate


class Worker:
    def __init__(self, model: str, engine: str, file: str, threads: str, precision: str) -> None:
        self._model, self._engine, self._file, self._threads = MODELS[model], engine, Path(file), int(threads)
        self._precision = precision
        self._generate: Generate | None = None

    def write_file(self) -> int:
        """Writes what the engine starts from, if that is not the model's own file. Gives `bytes_for_a_token`."""
        model = self._model.load()
        if self._engine == "kiln-c++":
            import kiln

            fast = kiln.compile(model, precision=self._precision or None)
            _through_transformers(self._model, fast)(8, 2)
            kiln.save(fast, self._file, compact=bool(self._precision))
        elif self._engine == "ctranslate2":
            from ctranslate2.converters import TransformersConverter

            TransformersConverter(self._model.name).convert(
                str(self._file), quantization=self._precision or "float32", force=True
            )
        elif self._engine == "llama.cpp":
            from . import gguf_file

            gguf_file.write(model, self._file)
            if self._precision:
                gguf_file.quantize(self._file, self._precision)
        return bytes_for_a_token(model)

    def import_libraries(self) -> None:
        importlib.import_module(_LIBRARIES[self._engine])
        if self._engine in ("eager", "kiln"):
            # transformers imports a model's code when it first meets the model.
            self._model.load()

    def time(self, length: int, count: int) -> dict[str, Any]:
        started = time.perf_counter()
        self._generate = self._generate or self._load()
        loaded = time.perf_counter()
        tokens = self._generate(length, count)
        return {"load": loaded - started, "seconds": time.perf_counter() - loaded, "tokens": tokens}

    def _load(self) -> Generate:
        if self._engine == "ctranslate2":
            return _through_ctranslate2(self._model, self._file, self._threads, self._precision)
        if self._engine == "llama.cpp":
            return _through_llama_cpp(self._file, self._threads)
        module = self._model.load()
        return _through_transformers(
            self._model,
            sys.modules["kiln"].compile(module, precision=self._precision or None)
            if self._engine == "kiln"
            else module,
        )


if __name__ == "__main__":
    serve(Worker(*sys.argv[1:]))
