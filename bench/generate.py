"""What distilgpt2's default generate(), which falls back, costs through a wrapper: python -m bench.generate"""

import statistics
import time
import warnings

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kiln

NAME = "distilbert/distilgpt2"
ROUNDS = 9
NEW_TOKENS = 20


def main() -> None:
    warnings.simplefilter("ignore", kiln.FallbackWarning)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer("The clay is dry, and the kiln is", return_tensors="pt")
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": tokenizer.eos_token_id}
    models = {"eager": model, "kiln": kiln.compile(model)}
    expected = model.generate(**prompt, **settings)

    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, one in models.items():
            start = time.perf_counter()
            tokens = one.generate(**prompt, **settings)
            seconds[name].append(time.perf_counter() - start)
            if not torch.equal(tokens, expected):
                raise SystemExit(f"{name} generated other tokens than eager")

    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name:6} {median * 1e3:7.1f} ms for {NEW_TOKENS} tokens, {median / medians['eager']:.3f}x eager's time")


if __name__ == "__main__":
    main()
