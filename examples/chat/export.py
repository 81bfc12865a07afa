"""Saves SmolLM2 for chat.cpp, with the text of each of its tokens, and prints the ids of a question.

usage: python export.py smollm2.pt tokens.txt "A question."
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kiln

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(model_path: str, tokens_path: str, question: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    model = kiln.compile(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32))
    model.generate(**prompt, max_new_tokens=1)
    kiln.save(model, model_path)

    # kiln takes and gives ids, so a real program has a tokenizer beside it. This table is enough for English.
    texts = (tokenizer.decode([token], skip_special_tokens=True).replace("\0", "") for token in range(len(tokenizer)))
    Path(tokens_path).write_bytes("\0".join(texts).encode())
    print(*prompt["input_ids"][0].tolist())


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
