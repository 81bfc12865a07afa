"""Times distilgpt2's default generate() through a wrapper, against eager."""

import warnings

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kiln

from ..support import timing
from ..support.arguments import Parser

NAME = "distilbert/distilgpt2"
NEW_TOKENS = 20


def main(parser: Parser) -> None:
    parser.add_count("--rounds", 3, "how many turns each takes")
    rounds = parser.parse_args().rounds
    warnings.simplefilter("ignore", kiln.FallbackWarning)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer("The clay is dry, and the kiln is", return_tensors="pt")
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": tokenizer.eos_token_id}
    calls = {"eager": model.generate, "kiln": kiln.compile(model).generate}
    calls = {name: lambda given, generate=generate: generate(**given, **settings) for name, generate in calls.items()}
    if not torch.equal(calls["kiln"](prompt), calls["eager"](prompt)):
        raise SystemExit("kiln generated other tokens than eager")
    medians = timing.take_turns(calls, prompt, rounds, seconds=0)
    for name, median in medians.items():
        print(f"{name:6} {median * 1e3:7.1f} ms for {NEW_TOKENS} tokens, {median / medians['eager']:.3f}x eager's time")
