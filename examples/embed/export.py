"""Saves all-MiniLM-L6-v2 for embed.cpp, and prints a sentence's token ids, which that program takes.

usage: python export.py minilm.pt "A sentence to embed."
"""

import sys

import torch
from torch.export import Dim
from transformers import AutoModel, AutoTokenizer

import kiln

NAME = "sentence-transformers/all-MiniLM-L6-v2"
LENGTH = 256


class Embedder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.bert(input_ids, attention_mask).last_hidden_state
        return torch.nn.functional.normalize((tokens * attention_mask.unsqueeze(-1)).sum(1))


def main(path: str, sentence: str) -> None:
    tokens = AutoTokenizer.from_pretrained(NAME)(sentence, truncation=True, max_length=LENGTH, return_tensors="pt")
    sizes = {0: Dim("batch", max=64), 1: Dim("length", max=LENGTH)}
    embedder = kiln.compile(
        Embedder().eval(),
        example_inputs=(tokens.input_ids, tokens.attention_mask),
        dynamic_shapes={"input_ids": sizes, "attention_mask": sizes},
    )
    kiln.save(embedder, path)
    print(*tokens.input_ids[0].tolist())


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
