"""Compiled transforms in DataLoader workers give what the plain ones give."""

import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision.transforms import v2

import kiln
from support import ignoring, running_the_original


class Policy:
    def __init__(self):
        self.operations = [lambda image: image.flip(-1), lambda image: 255 - image, lambda image: image // 2]

    def __call__(self, image):
        return random.choice(self.operations)(image)


def make_collate(padding):
    def collate(sequences):
        return pad_sequence(sequences, batch_first=True, padding_value=padding)

    return collate


def make_transforms(size=12):
    labels = {index: index % 3 for index in range(16)}
    steps = [v2.RandomCrop(size), v2.RandomHorizontalFlip(), v2.ColorJitter(0.3, 0.3, 0.3, 0.1)]
    finish = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]
    return {
        "policy": Policy(),
        "label": lambda index: labels[index],
        "collate": make_collate(-1),
        "on_tensors": v2.Compose(steps + finish),
        "on_images": v2.Compose([*steps, v2.PILToTensor(), *finish]),
        "fixed": v2.Compose([v2.CenterCrop(8), *finish]),
    }


class Samples(Dataset):
    def __init__(self, transforms):
        self.images = torch.randint(256, (16, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        self.transforms = transforms

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        random.seed(index), torch.manual_seed(index)
        image, transforms = self.images[index], self.transforms
        with ignoring(kiln.FallbackWarning):
            sample = {name: transforms[name](image) for name in ("policy", "on_tensors", "fixed")}
            sample["on_images"] = transforms["on_images"](v2.functional.to_pil_image(image))
        sample["label"] = transforms["label"](index)
        sample["collate"] = transforms["collate"]([torch.arange(3) + index, torch.arange(1)])
        wrappers = [transforms[name] for name in ("collate", "fixed") if hasattr(transforms[name], "_kiln")]
        return sample, [kiln.explain(wrapper).compiled_calls for wrapper in wrappers]


def load(transforms, **settings):
    samples = Samples(transforms)
    sampler = DistributedSampler(samples, num_replicas=2, rank=1)
    return list(zip(*DataLoader(samples, batch_size=2, sampler=sampler, **settings), strict=True))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_lambdas_closures_and_seeded_pipelines_give_eagers_samples_in_workers(method):
    compiled = {name: kiln.compile(transform) for name, transform in make_transforms().items()}
    batches, counts = load(compiled, num_workers=2, multiprocessing_context=method)
    assert_close(batches, load(make_transforms())[0])
    assert all(calls[-1] >= 3 for calls in counts[-1])


@pytest.mark.parametrize("name", ["on_tensors", "on_images"])
def test_a_random_pipeline_runs_as_generated_code(name):
    pipeline = make_transforms(size=96)[name]
    fast = kiln.compile(pipeline)
    calls = 70
    with ignoring(kiln.FallbackWarning):
        for seed in range(calls):
            image = torch.randint(256, (3, 100 + seed % 3, 104), dtype=torch.uint8)
            given = image if name == "on_tensors" else v2.functional.to_pil_image(image)
            results = []
            for transform in (fast, pipeline):
                torch.manual_seed(seed)
                results.append((transform(given), torch.rand(1)))
            assert_close(*results)
    report = kiln.explain(fast)
    assert {"aten::mul_", "aten::sub", "aten::div_"} <= report.jit_ops.keys()
    # PIL does nearly all the work on images, so kiln soon leaves those alone.
    assert report.followed_calls >= (calls - 4 if name == "on_tensors" else 8)
    assert report.traces <= 1


def test_a_random_number_that_is_read_is_followed_but_a_coins_toss_is_guarded():
    shift = kiln.compile(lambda x: x.roll(int(torch.randint(4, ())) - int(torch.randint(4, ()))))
    with running_the_original(shift, "reads a random number"):
        for size in range(1, 5):
            shift(torch.randn(size))
    assert kiln.explain(shift).traces == 1

    flip = kiln.compile(v2.RandomHorizontalFlip(), strict=True)
    for _ in range(12):
        flip(torch.randn(3, 4, 4))
    assert kiln.explain(flip).compilations == 2
