import pytest
import torch

import kiln
from support import ignoring


def test_profile_tells_generated_steps_from_aten_steps_and_counts_their_operations():
    weight = torch.randn(32, 32)
    fast = kiln.compile(lambda x, *, scale: torch.linalg.det(torch.nn.functional.linear(x, weight).tanh() * scale))
    profile = kiln.profile(fast, torch.randn(32, 32, requires_grad=True), scale=0.5)

    (product,) = (step for step in profile.steps if step.flops)
    assert product.generated
    assert "linear" in product.ops
    assert product.flops == 2 * 32**3
    assert product.gflops_per_second == pytest.approx(product.flops / product.seconds / 1e9)
    (determinant,) = (step for step in profile.steps if not step.generated)
    assert "det" in determinant.ops
    assert 0 < profile.generated_share < 1
    assert sum(step.seconds for step in profile.steps) <= profile.seconds
    assert kiln.explain(fast).compiled_calls >= profile.calls >= 3
    assert f"ATen: {determinant.ops}" in str(profile)
    assert torch.is_grad_enabled()


def test_profile_of_a_call_that_falls_back_has_no_steps():
    fast = kiln.compile(lambda x: x * 2)
    with ignoring(kiln.FallbackWarning):
        profile = kiln.profile(fast, torch.randn(4).to_sparse())
    assert (profile.steps, profile.generated_share) == ([], 0)
    assert "No step of a plan ran" in str(profile)


def test_profile_passes_on_the_error_of_a_call_and_refuses_what_is_not_compiled():
    with pytest.raises(IndexError):
        kiln.profile(kiln.compile(lambda x: x[7]), torch.randn(4))
    with pytest.raises(TypeError, match="profile"):
        kiln.profile(torch.nn.Linear(2, 2), torch.randn(2))
