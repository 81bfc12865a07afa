"""Saves all-MiniLM-L6-v2 for embed.cpp, and prints a sentence's token ids, which that program takes.

usage: python export.py minilm.pt "A sentence to embed."
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import kiln

NAME = "sentence-transformers/all-MiniLM-L6-v2"
LENGTH = 32


class Embedder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.bert(input_ids, attention_mask).last_hidden_state
        return torch.nn.functional.normalize((tokens * attention_mask.unsqueeze(-1)).sum(1))


def main(path: str, sentence: str) -> None:
    embedder = kiln.compile(Embedder().eval(), strict=True)
    ids, whole = torch.zeros(1, LENGTH, dtype=torch.int64), torch.ones(1, LENGTH, dtype=torch.int64)
    with torch.no_grad():
        # BERT takes another path when nothing is padded, so the file needs a trace of each.
        for mask in (whole, whole.tril()):
            embedder(ids, mask)
    kiln.save(embedder, path)
    print(*AutoTokenizer.from_pretrained(NAME)(sentence, truncation=True, max_length=LENGTH).input_ids)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
