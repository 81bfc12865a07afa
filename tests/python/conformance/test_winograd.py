"""The error of 3x3 convolutions against float64, with Winograd's method and without."""

import copy
import math

import pytest
import torch
from agreement import assert_only_generated_code_ran

import kiln

pytestmark = pytest.mark.usefixtures("no_grad")

# Relative to the largest output. docs/accuracy.md states these.
MOST_ERROR = {"direct": 3e-6, "winograd": 1e-5}


def compiled_result(layer, x, winograd):
    fast = kiln.compile(layer, winograd=winograd)
    fast(torch.ones_like(x))
    result = fast(x)
    assert_only_generated_code_ran(fast)
    return result


@pytest.mark.parametrize(
    ("channels", "filters", "image", "padding"),
    [(64, 64, (56, 56), 1), (256, 256, (14, 14), 1), (35, 47, (19, 30), 2), (48, 32, (33, 9), 0)],
)
def test_error_is_within_the_documented_bound(channels, filters, image, padding, cpu, full, show):
    layer = torch.nn.Conv2d(channels, filters, 3, padding=padding)
    x = torch.randn(2, channels, *image).relu()
    exact = copy.deepcopy(layer).double()(x.double())
    results = {method: compiled_result(layer, x, method == "winograd") for method in MOST_ERROR} | {"eager": layer(x)}
    assert not torch.equal(results["direct"], results["winograd"]), "one method served both"

    errors = {method: ((y - exact).abs().max() / exact.abs().max()).item() for method, y in results.items()}
    if full:
        show(f"{layer} on {image} under {cpu}: {', '.join(f'{name} {error:.1e}' for name, error in errors.items())}")
    for method, bound in MOST_ERROR.items():
        assert errors[method] <= bound


@pytest.mark.parametrize("edge", [math.inf, math.nan])
def test_a_value_that_is_not_finite_spoils_only_nearby_outputs_and_without_winograd_only_eagers(edge):
    layer = torch.nn.Conv2d(64, 64, 3, padding=1)
    x = torch.randn(1, 64, 32, 32)
    x[0, 5, 15, 16] = edge
    want = layer(x)
    torch.testing.assert_close(compiled_result(layer, x, winograd=False), want, equal_nan=True)

    got = compiled_result(layer, x, winograd=True)
    assert not got[~want.isfinite()].isfinite().any()
    got[..., 11:20, 12:21] = want[..., 11:20, 12:21]
    torch.testing.assert_close(got, want, equal_nan=True)
