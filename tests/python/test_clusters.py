"""Existing engines carry a wrapper past one process: Dask, DDP and Lightning, all on loopback."""

import copy
import importlib
import os
import socket
import sys

import pytest
import torch
from torch.testing import assert_close

import kiln
import models
from support import run_script

PRIVATE_MODEL = """
import torch

class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(24, 70), torch.nn.GELU(), torch.nn.Linear(70, 5))
"""


def predict(fast, batch):
    with torch.no_grad():
        output = fast(batch)
    report = kiln.explain(fast)
    return (
        output,
        (kiln.original(fast), report.traces, report.fallback_calls, bool(report.jit_ops)),
        os.getenv("KILN_CPU"),
    )


def test_dask_workers_that_lack_the_class_run_a_scattered_model(tmp_path, monkeypatch):
    from distributed import Client, Nanny, Scheduler, SpecCluster

    monkeypatch.delenv("KILN_CPU", raising=False)
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    settings = local | {"nthreads": 1, "local_directory": str(tmp_path)}
    workers = {
        "native": {"cls": Nanny, "options": settings},
        "capped": {"cls": Nanny, "options": settings | {"env": {"KILN_CPU": "baseline"}}},
    }
    scheduler = {"cls": Scheduler, "options": local | {"dashboard": False}}
    with SpecCluster(workers, scheduler) as cluster, Client(cluster) as client:
        # The workers have started, so they will never find this module.
        (tmp_path / "only_on_the_client.py").write_text(PRIVATE_MODEL)
        monkeypatch.syspath_prepend(tmp_path)
        model = importlib.import_module("only_on_the_client").Net().eval()
        batches = torch.randn(4, 9, 24)
        [fast] = client.scatter([kiln.compile(model, example_inputs=(batches[0],))], broadcast=True)
        for worker, cap in (("native", None), ("capped", "baseline")):
            futures = [client.submit(predict, fast, batch.clone(), workers=worker, pure=False) for batch in batches]
            outputs, states, caps = zip(*client.gather(futures), strict=True)
            assert_close(torch.stack(outputs), model(batches))
            assert (set(states), set(caps)) == ({(None, 0, 0, True)}, {cap})
    del sys.modules["only_on_the_client"]


def train_under_ddp(rank, store, fast):
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    # `spawn` shares the weights among the ranks, and DDP needs each to have its own.
    fast, plain = copy.deepcopy(fast), copy.deepcopy(kiln.original(fast))
    evaluations = []
    for model in (fast, plain):
        torch.manual_seed(rank)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(parallel.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            parallel.train()(models.images()).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                evaluations.append(parallel.eval()(models.images()))
    assert_close(fast.state_dict(), plain.state_dict())
    assert_close(evaluations[:3], evaluations[3:])
    report = kiln.explain(fast)
    assert (report.compiled_calls, report.compiled_backward_passes, report.fallback_calls) == (5, 2, 0), report
    torch.distributed.destroy_process_group()


def test_training_under_ddp_ends_with_eagers_weights_and_runs_compiled(tmp_path):
    fast = kiln.compile(models.Cnn(), example_inputs=(models.images(),))
    torch.multiprocessing.spawn(train_under_ddp, args=(tmp_path / "store", fast), nprocs=2)


LIGHTNING = """
    import sys, warnings
    import lightning, torch, kiln
    from torch import nn
    from torch.utils.data import DataLoader

    warnings.simplefilter("error", kiln.FallbackWarning)

    class Pair(lightning.LightningModule):
        '''Trains a compiled encoder beside a plain twin, on the same batches.'''

        def __init__(self):
            super().__init__()
            self.net, self.twin = (nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)) for _ in range(2))
            self.twin.load_state_dict(self.net.state_dict())
            self.part = nn.Linear(4, 4).requires_grad_(False)

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            batch = self.part(batch)
            return (self(batch) - batch).square().mean() + (self.twin(batch) - batch).square().mean()

        def validation_step(self, batch):
            torch.testing.assert_close(self(batch), self.twin(batch))

        def on_validation_end(self):
            wrappers = [module for module in (self, self.part) if hasattr(module, "_kiln")]
            assert wrappers and all(kiln.explain(wrapper).compiled_calls > 0 for wrapper in wrappers)

        def on_train_end(self):
            trained = self if hasattr(self, "_kiln") else self.net
            assert kiln.explain(trained).compiled_backward_passes > 0, kiln.explain(trained)

        def configure_optimizers(self):
            return torch.optim.SGD([*self.net.parameters(), *self.twin.parameters()], lr=0.1)

    def fit(strategy, devices, whole):
        torch.manual_seed(0)
        model, data = Pair(), torch.randn(16, 4)
        before = model.net[0].weight.clone()
        model.part = kiln.compile(model.part)
        if whole:
            model = kiln.compile(model)
        else:
            model.net = kiln.compile(model.net)
        trainer = lightning.Trainer(
            strategy=strategy, devices=devices, accelerator="cpu", max_epochs=2, num_sanity_val_steps=0, barebones=True
        )
        trainer.fit(model, DataLoader(data, batch_size=4), DataLoader(data, batch_size=4))
        if trainer.is_global_zero:
            torch.save(trainer.model, "model.pt")
            loaded = torch.load("model.pt", weights_only=False).eval()
            assert isinstance(loaded, Pair) and not torch.equal(loaded.net[0].weight, before)
            torch.testing.assert_close(loaded.state_dict(), model.state_dict())
            torch.testing.assert_close(loaded(data), model.twin(data))
            print("fitted under", strategy)

    if __name__ == "__main__":
        for run in sys.argv[1:]:
            strategy, devices, extent = run.split(",")
            fit(strategy, int(devices), extent == "whole")
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.mark.parametrize(
    "runs",
    [("auto,1,whole", "auto,1,part", "ddp_spawn,2,whole"), ("ddp,2,whole", "ddp,2,part")],
    ids=["ddp_spawn", "ddp"],
)
def test_lightning_fits_a_module_compiled_whole_or_in_part(tmp_path, runs):
    printed = run_script(LIGHTNING, *runs, cwd=tmp_path, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
    assert printed.splitlines() == [f"fitted under {run.partition(',')[0]}" for run in runs]


def test_ddp_leaves_the_weights_of_an_unused_output_as_eager_does(tmp_path):
    script = """
        import copy, torch, kiln
        from test_training import Towers

        torch.distributed.init_process_group("gloo", init_method="file://" + __file__ + ".store", rank=0, world_size=1)
        plain = Towers()
        fast = kiln.compile(copy.deepcopy(plain))
        results = []
        for model in (fast, plain):
            torch.manual_seed(0)
            parallel = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
            for _ in range(6):
                optimizer.zero_grad()
                parallel(torch.randn(6, 4))[0].square().mean().backward()
                optimizer.step()
            results.append([(weight, weight.grad) for weight in model.parameters()])
        torch.testing.assert_close(*results)
        assert kiln.explain(fast).compiled_backward_passes >= 4, kiln.explain(fast)
        torch.distributed.destroy_process_group()
    """
    run_script(script, cwd=tmp_path)
