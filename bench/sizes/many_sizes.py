"""Exports a model once, and has a C++ program run it on calls of many sizes, against eager in Python.

all-MiniLM-L6-v2 embeds 500 sentences of a text, once in padded batches of 1 to 32 and once in unpadded ones. ResNet-18
classifies 60 batches of 1 to 8 images, 64 to 320 pixels a side. It exits with 1 where kiln's results differ.
"""

import collections
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

import kiln

from .. import workloads
from ..comparison.reference import TOLERANCE
from ..support import table
from ..support.arguments import Parser
from ..support.machine import BUILD

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROUNDS = 3
SENTENCES = 500

Call = tuple[Tensor, ...]


class Embedder(nn.Module):
    def __init__(self, bert: nn.Module) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return nn.functional.normalize((self.bert(ids, mask).last_hidden_state * mask.unsqueeze(-1)).sum(1))


def sentences_of(text: Path) -> list[str]:
    found = re.split(r"(?<=[.!?]) (?=[A-Z])", " ".join(text.read_text(errors="replace").split()))
    sentences = [sentence for sentence in found if 4 <= len(sentence.split()) <= 50]
    if len(sentences) < SENTENCES:
        sys.exit(f"{text} has {len(sentences)} sentences of 4 to 50 words, and {SENTENCES} are needed")
    return sentences[:SENTENCES]


def in_batches(items: Sequence[str], choices: random.Random) -> Iterator[Sequence[str]]:
    while items:
        count = choices.randint(1, 32)
        yield items[:count]
        items = items[count:]


def minilm(text: Path) -> tuple[nn.Module, list[Call], Any]:
    from transformers import AutoModel, AutoTokenizer

    tokenizer, choices, sentences = AutoTokenizer.from_pretrained(MINILM), random.Random(0), sentences_of(text)
    by_length = collections.defaultdict(list)
    for sentence in sentences:
        by_length[len(tokenizer(sentence).input_ids)].append(sentence)
    batches = [batch for group in (sentences, *by_length.values()) for batch in in_batches(group, choices)]
    choices.shuffle(batches)
    encoded = [tokenizer(list(batch), padding=True, return_tensors="pt") for batch in batches]
    sizes = {0: Dim("batch", max=32), 1: Dim("length", max=512)}
    model = Embedder(AutoModel.from_pretrained(MINILM)).eval()
    return model, [(batch.input_ids, batch.attention_mask) for batch in encoded], (sizes, sizes)


def resnet18() -> tuple[nn.Module, list[Call], Any]:
    choose = random.Random(0).randint
    calls: list[Call] = [(torch.randn(choose(1, 8), 3, choose(64, 320), choose(64, 320)),) for _ in range(60)]
    sizes = {0: Dim("batch", max=8), 2: Dim("height", min=64, max=320), 3: Dim("width", min=64, max=320)}
    return workloads.build("resnet18")[0], calls, (sizes,)


def measure(model: nn.Module, calls: list[Call], dynamic_shapes: Any, threads: int) -> dict[str, float]:
    """Eager and a new C++ process take turns, since the machine's speed drifts. Gives the median round."""
    start = time.perf_counter()
    fast = kiln.compile(model, example_inputs=calls[0], dynamic_shapes=dynamic_shapes)
    export_seconds = time.perf_counter() - start
    rounds: list[dict[str, float]] = []
    with tempfile.TemporaryDirectory() as folder:
        kiln.save(fast, f"{folder}/model.pt")
        command = [str(BUILD / "bench" / "many_sizes"), f"{folder}/model.pt", f"{folder}/calls.pt", str(threads)]
        for _ in range(ROUNDS):
            start = time.perf_counter()
            known = tuple((*call, model(*call)) for call in calls)
            times = {"export": export_seconds, "eager": time.perf_counter() - start}
            torch.save(known, f"{folder}/calls.pt")
            rounds.append(times | json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
    return sorted(rounds, key=lambda found: found["eager"] / found["total"])[ROUNDS // 2]


@torch.no_grad()
def main(parser: Parser) -> bool:
    parser.add_argument("models", nargs="*", choices=("minilm", "resnet18"), help="(both)")
    parser.add_argument("--text", type=Path, metavar="FILE", help="English prose, for minilm")
    parser.add_threads()
    arguments = parser.parse_args()
    names = arguments.models or ["minilm", "resnet18"]
    if "minilm" in names and arguments.text is None:
        parser.error("minilm needs --text")
    torch.set_num_threads(arguments.threads)

    rows = [["model", "calls", "shapes", "plans", "export, s", "eager, s", "kiln, s", "speed-up", "again, s", "error"]]
    failed = False
    for name in names:
        model, calls, dynamic_shapes = minilm(arguments.text) if name == "minilm" else resnet18()
        found = measure(model, calls, dynamic_shapes, arguments.threads)
        counts = [len(calls), len({call[0].shape for call in calls}), found["plans"]]
        seconds = map(table.figure, (found["export"], found["eager"], found["total"]))
        rest = [f"{found['eager'] / found['total']:.2f}x", table.figure(found["warm"]), f"{found['error']:.0e}"]
        rows.append([name, *map(str, counts), *seconds, *rest])
        failed |= found["error"] > TOLERANCE or found["fallback_calls"] > 0
    print(table.markdown(rows))
    print("kiln's time includes loading and compiling; again is a second pass over the same calls.")
    return failed
