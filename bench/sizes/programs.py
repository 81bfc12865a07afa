"""Programs whose inputs vary in size, as their users would write them."""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from .. import workloads

_WORDS = (
    "the of a to in is for on how what why river city price music engine garden history protein network election "
    "weather recipe museum language battery holiday photosynthesis cheapest renovating schedule symptoms between"
).split()


@dataclass
class Program:
    model: Any
    # Each is one request, which `serve` gives to the model or to its wrapper.
    requests: Sequence[Any]
    serve: Callable[[Any, Any], Any]
    # Makes the arguments of `kiln.compile` that declare the same sizes.
    declaration: Callable[[], dict[str, Any]]


class GraphNetwork(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Linear(16, width)
        self.layers = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(3))
        self.head = nn.Linear(width, 4)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        state = self.embed(nodes)
        for layer in self.layers:
            messages = torch.zeros_like(state).index_add_(0, edges[1], state[edges[0]])
            state = torch.relu(layer(torch.cat([state, messages], 1)))
        logits: Tensor = self.head(state.mean(0))
        return logits


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.history = nn.EmbeddingBag(100_000, 64, mode="mean")
        self.profile = nn.Sequential(nn.Linear(13, 64), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, features: Tensor, items: Tensor, offsets: Tensor) -> Tensor:
        return torch.sigmoid(self.top(torch.cat([self.profile(features), self.history(items, offsets)], 1)))


def _sentence(draw: random.Random, fewest: int, most: int) -> str:
    return " ".join(draw.choices(_WORDS, k=round(draw.triangular(fewest, most, fewest + (most - fewest) / 4))))


def _of_tensors(model: nn.Module, calls: Sequence[tuple[Tensor, ...]], dims: Sequence[Sequence[int]]) -> Program:
    shapes = tuple(dict.fromkeys(varying, Dim.AUTO) for varying in dims)
    return Program(
        model.eval(),
        calls,
        lambda run, call: run(*call),
        lambda: {"example_inputs": calls[0], "dynamic_shapes": shapes},
    )


def _declaring_text(features: dict[str, Tensor], is_one_argument: bool) -> dict[str, Any]:
    shapes = {name: {0: Dim("batch", max=64), 1: Dim("length", max=512)} for name in features}
    if is_one_argument:
        return {"example_inputs": (features,), "dynamic_shapes": (shapes,)}
    return {"example_inputs": features, "dynamic_shapes": shapes}


def _embedding(requests: Sequence[Any]) -> Program:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").eval()
    return Program(
        model,
        requests,
        lambda run, texts: run.encode(texts, convert_to_tensor=True),
        lambda: _declaring_text(dict(model.tokenize(["a first sentence", "another"])), is_one_argument=True),
    )


def queries(draw: random.Random) -> Program:
    return _embedding([_sentence(draw, 2, 24) for _ in range(400)])


def sentences(draw: random.Random) -> Program:
    return _embedding([list(batch) for batch in itertools.batched((_sentence(draw, 5, 50) for _ in range(600)), 16)])


def reranking(draw: random.Random) -> Program:
    from sentence_transformers import CrossEncoder

    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu").eval()
    groups = [
        [(query, _sentence(draw, 10, 70)) for _ in range(draw.randint(3, 12))]
        for query in (_sentence(draw, 2, 12) for _ in range(80))
    ]

    def declaration() -> dict[str, Any]:
        features = model.tokenizer(groups[0], padding=True, return_tensors="pt")
        return _declaring_text(dict(features), is_one_argument=False)

    return Program(model, groups, lambda run, pairs: run.predict(pairs, convert_to_tensor=True), declaration)


def images(draw: random.Random) -> Program:
    sizes = draw.sample(list(itertools.product(range(96, 321), repeat=2)), 250)
    return _of_tensors(workloads.build("resnet18")[0], [(torch.randn(1, 3, *size),) for size in sizes], [(2, 3)])


def sequences(draw: random.Random) -> Program:
    calls = [(torch.randn(1, draw.randint(1, 120), 64),) for _ in range(800)]
    return _of_tensors(workloads.build("lstm")[0], calls, [(1,)])


def graphs(draw: random.Random) -> Program:
    counts = [(nodes, draw.randint(2 * nodes, 8 * nodes)) for nodes in (draw.randint(20, 400) for _ in range(4000))]
    calls = [(torch.randn(nodes, 16), torch.randint(nodes, (2, edges))) for nodes, edges in counts]
    return _of_tensors(GraphNetwork(), calls, [(0,), (1,)])


def baskets(draw: random.Random) -> Program:
    calls = []
    for _ in range(4000):
        lengths = torch.randint(1, 40, (draw.randint(16, 256),))
        items = torch.randint(100_000, (int(lengths.sum()),))
        calls.append((torch.randn(len(lengths), 13), items, lengths.cumsum(0) - lengths))
    return _of_tensors(Recommender(), calls, [(0,), (0,), (0,)])


PROGRAMS = {make.__name__: make for make in (queries, sentences, reranking, images, sequences, graphs, baskets)}
