"""Gives each of two spawned ranks a data set whose `target_transform` is a lambda over a local dict."""

from collections.abc import Callable

import torch
import torch.multiprocessing
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import kiln

RANKS = 2


class Images(Dataset):
    def __init__(self, target_transform: Callable[[int], int]) -> None:
        self.images, self.target_transform = torch.rand(32, 3, 8, 8), target_transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index], self.target_transform(index % 10)


def read_share(rank: int, dataset: Dataset) -> None:
    loader = DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset, num_replicas=RANKS, rank=rank))
    labels = torch.cat([labels for _, labels in loader])
    print(f"rank {rank}: {len(labels)} images, with labels {sorted(set(labels.tolist()))}\n", end="")


def main() -> None:
    coarse_label = {fine: 100 + fine % 2 for fine in range(10)}
    dataset = Images(target_transform=kiln.compile(lambda label: coarse_label[label]))
    torch.multiprocessing.spawn(read_share, args=(dataset,), nprocs=RANKS)


if __name__ == "__main__":
    main()
