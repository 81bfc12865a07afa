import zlib

import pytest
import torch
from agreement import assert_same_outcome, observe, reference_for, reloaded
from gradients import Differentiated
from random_programs import RandomProgram

import kiln
from support import ignoring

# Eager warns of some of what the programs do, such as a masked write to an expanded tensor.
pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:.*is deprecated")]


def programs(name, count, **options):
    """Each test and each instruction set has programs of its own."""
    return (RandomProgram(zlib.crc32(name.encode()) + i, **options) for i in range(count))


def assert_agrees(fast, program):
    inputs = program.inputs()
    want = observe(program.function, inputs)
    try:
        assert want.error is None
        assert_same_outcome(observe(fast, inputs), want, reference_for(program.function, inputs))
    except AssertionError as error:
        error.add_note(f"{program.source}\nof {[(x.dtype, x.shape, x.stride()) for x in inputs]}")
        raise


def test_random_programs_agree_with_eager(cpu, full):
    for program in programs(cpu, 400 if full else 20):
        fast = kiln.compile(program.function, strict=True)
        for _ in range(3):
            assert_agrees(fast, program)
        report = kiln.explain(fast)
        assert (report.traces, report.fallback_calls) == (1, 0)
        assert report.compiled_calls >= 2


def test_a_plan_that_misses_a_branch_leaves_no_write_behind(full):
    branched = 0
    for program in programs("branches", 300 if full else 15, steps=6, branches=True):
        fast = kiln.compile(program.function, strict=True)
        for _ in range(6):
            assert_agrees(fast, program)
        report = kiln.explain(fast)
        assert report.fallback_calls == 0
        branched += report.traces == 2
    assert branched >= 10


def test_a_saved_and_loaded_program_gives_the_same_bits(full):
    for program in programs("saved", 200 if full else 15):
        fast = kiln.compile(program.function, strict=True)
        fast(*program.inputs())
        loaded = reloaded(reloaded(fast))
        assert kiln.explain(loaded).signatures == kiln.explain(fast).signatures
        assert_agrees(loaded, program)

        inputs = program.inputs()
        torch.testing.assert_close(observe(loaded, inputs).values(), observe(fast, inputs).values(), rtol=0, atol=0)
        report = kiln.explain(loaded)
        assert (report.traces, report.fallback_calls) == (0, 0)
        assert report.compiled_calls >= 1
        assert (report.jit_ops, report.aten_ops) == (kiln.explain(fast).jit_ops, kiln.explain(fast).aten_ops)


@pytest.mark.parametrize("whole_step", [False, True])
def test_random_programs_give_eagers_gradients(full, show, whole_step):
    compared = compiled = 0
    for program in programs(f"gradients {whole_step}", 1500 if full else 80, steps=10):
        wanted = [x.dtype == torch.float32 for x in program.inputs()]

        def results(*tensors, program=program):
            # Results that share memory would leave the call to autograd.
            return [value * 1 for value in program.function(*(x.clone() for x in tensors))]

        eager = Differentiated(results, wanted, torch.clone)
        first = observe(eager, program.inputs())
        # Many programs write to a tensor that autograd has saved.
        if first.error is not None or not any(first.result[0]):
            continue
        wrapper = kiln.compile(eager if whole_step else results)
        fast = wrapper if whole_step else Differentiated(wrapper, wanted, torch.clone)
        with torch.enable_grad(), ignoring(kiln.FallbackWarning):
            for _ in range(4):
                inputs = program.inputs()
                try:
                    assert_same_outcome(observe(fast, inputs), observe(eager, inputs), reference_for(eager, inputs))
                except AssertionError as error:
                    error.add_note(f"{program.source}\nof {[(x.dtype, x.shape, x.stride()) for x in inputs]}")
                    raise
        report = kiln.explain(wrapper)
        compared += 1
        compiled += report.compiled_backward_passes > 0
    show(f"random programs with gradients: {compiled} of {compared} ran a compiled backward pass")
    assert compiled >= 0.8 * compared >= 15
