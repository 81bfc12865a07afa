"""Sends an augmentation policy made of lambdas to spawned DataLoader workers, which plain pickle refuses to do."""

import random
from collections import Counter
from collections.abc import Callable

import torch
from torch.utils.data import DataLoader, Dataset

import kiln


class Policy:
    def __init__(self, strength: float) -> None:
        # Each operation is compiled. The choice among them is Python's, so it runs as Python on every call.
        self.operations = {
            "brighten": kiln.compile(lambda image: (image * (1 + strength)).clamp(0, 1)),
            "invert": kiln.compile(lambda image: 1 - image),
            "mirror": kiln.compile(lambda image: image.flip(-1)),
        }

    def __call__(self, image: torch.Tensor) -> tuple[torch.Tensor, str]:
        name = random.choice(list(self.operations))
        return self.operations[name](image), name


class Images(Dataset):
    def __init__(self, transform: Callable) -> None:
        self.images, self.transform = torch.rand(64, 3, 16, 16), transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, str]:
        return self.transform(self.images[index])


def main() -> None:
    torch.manual_seed(0)
    loader = DataLoader(Images(Policy(strength=0.3)), batch_size=8, num_workers=2, multiprocessing_context="spawn")
    chosen = Counter(name for _, names in loader for name in names)
    print(f"{chosen.total()} images, by {', '.join(sorted(chosen))}")


if __name__ == "__main__":
    main()
