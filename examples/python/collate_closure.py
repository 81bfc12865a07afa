"""Pads batches in spawned DataLoader workers with a `collate_fn` that a factory returns."""

from collections.abc import Callable

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

import kiln


def make_collate(padding_id: int) -> Callable:
    def collate(sequences: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        ids = pad_sequence(sequences, batch_first=True, padding_value=padding_id)
        return {"ids": ids, "mask": ids != padding_id}

    return collate


def main() -> None:
    sequences = [torch.arange(1 + index % 4) for index in range(16)]
    loader = DataLoader(
        sequences,
        batch_size=2,
        sampler=DistributedSampler(sequences, num_replicas=2, rank=0, shuffle=False),
        collate_fn=kiln.compile(make_collate(padding_id=-1)),
        num_workers=1,
        multiprocessing_context="spawn",
    )
    for batch in loader:
        print(f"ids {batch['ids'].tolist()}, tokens {batch['mask'].sum()}")


if __name__ == "__main__":
    main()
