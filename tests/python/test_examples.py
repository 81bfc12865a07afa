"""The examples run, and print what they promise."""

import re

from support import EXAMPLES, run_python


def run_example(name, folder):
    return run_python(EXAMPLES / "python" / name, cwd=folder, with_tests=False)


def test_a_cnn_is_saved_mid_training_and_evaluated_in_a_spawned_process(tmp_path):
    printed = run_example("spawn_and_checkpoint.py", tmp_path)
    assert float(re.fullmatch(r"accuracy in the child: (\S+); compiled calls: 1\n", printed)[1]) > 0.9


def test_a_policy_of_lambdas_runs_in_spawned_workers(tmp_path):
    assert run_example("augmentation_policy.py", tmp_path) == "64 images, by brighten, invert, mirror\n"


def test_a_lambda_target_transform_reaches_each_rank(tmp_path):
    lines = sorted(run_example("target_transform.py", tmp_path).splitlines())
    assert lines == [f"rank {rank}: 16 images, with labels [100, 101]" for rank in range(2)]


def test_a_closure_pads_batches_in_a_spawned_worker(tmp_path):
    assert run_example("collate_closure.py", tmp_path) == "ids [[0, -1, -1], [0, 1, 2]], tokens 4\n" * 4


def test_a_lightning_module_with_unpicklable_attributes_is_saved_and_logged(tmp_path):
    printed = run_example("lightning_mlflow.py", tmp_path)
    for source in ("torch.load", "MLflow"):
        assert f"from {source}: agrees with eager; compiled calls: 1" in printed
