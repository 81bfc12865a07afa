"""What forward learns without naming an attribute or calling an op still takes effect, or the original runs."""

import concurrent.futures
import dataclasses
import decimal
import functools
import hashlib
import io
import json
import operator
import queue
import sys
import threading
import types
import warnings
import weakref
import xml.etree.ElementTree as ET

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
from support import assert_as_eager, compiled_calls, ignoring, saved

pytestmark = pytest.mark.usefixtures("no_grad")


class Config:
    __match_args__ = ("scale",)

    def __init__(self):
        self.scale = 2.0


def assert_follows(function, *calls):
    """Each call is a tuple of arguments. They may fall back."""
    fast = kiln.compile(function)
    with ignoring(kiln.FallbackWarning):
        for arguments in calls * 2:
            assert_close(fast(*arguments), function(*arguments))


def test_events_that_another_tool_disabled_under_the_same_id_are_heard():
    config = Config()

    def scale():
        return config.scale

    def step(x):
        return x * scale()

    monitoring, start = sys.monitoring, sys.monitoring.events.PY_START
    monitoring.use_tool_id(4, "another tool")
    monitoring.register_callback(4, start, lambda code, offset: monitoring.DISABLE if code is scale.__code__ else None)
    monitoring.set_events(4, start)
    step(torch.ones(1))
    monitoring.free_tool_id(4)
    fast = kiln.compile(step)
    for config.scale in (2.0, 3.0):
        assert_as_eager(fast, torch.randn(3))


IDENTITY_TESTS = {
    "is": lambda held: lambda x: x is held,
    "is_not": lambda held: lambda x: x is not held,
    "any": lambda held: lambda x: any(x is one for one in [held]),
    "operator": lambda held: lambda x: operator.is_(x, held),
    "partial": lambda held: functools.partial(operator.is_, held),
    "set": lambda held: (lambda known: lambda x: x in known)({held}),
    "weak_reference": lambda held: (lambda reference: lambda x: reference() is x)(weakref.ref(held)),
    "address": lambda held: lambda x: x._cdata == held._cdata,
    "alias": lambda held: lambda x: torch._C._is_alias_of(x, held),
    "id": lambda held: (lambda known: lambda x: id(x) == known)(id(held)),
}


@pytest.mark.parametrize("held_first", [False, True])
@pytest.mark.parametrize("kind", IDENTITY_TESTS)
def test_an_argument_that_is_a_tensor_of_the_model_is_told_from_others(kind, held_first):
    held = torch.randn(3)
    is_held = IDENTITY_TESTS[kind](held)
    calls = [(torch.randn(3),), (torch.randn(3),), (held,), (held,)]
    assert_follows(lambda x: x * 2 if is_held(x) else x * 3, *(calls[::-1] if held_first else calls))


def test_a_test_of_identity_leaves_other_arguments_compiled():
    cached = torch.randn(3)
    assert_as_eager(kiln.compile(lambda x: x * 2 if x is cached else x * 3), torch.randn(3))


@dataclasses.dataclass
class Options:
    scale: float = 2.0


@pytest.mark.parametrize("make", [Options, lambda: {"scale": 2.0}, lambda: [2.0]])
@pytest.mark.parametrize("held_first", [False, True])
def test_a_container_that_is_the_models_own_is_told_from_an_equal_one(make, held_first):
    default, x = make(), torch.randn(3)
    calls = [(x, make()), (x, default)]
    assert_follows(lambda x, options: x * 2 if options is default else x * 3, *(calls[::-1] if held_first else calls))


def test_comparing_a_container_with_a_sentinel_is_compiled():
    unset = object()
    assert_as_eager(kiln.compile(lambda x, sizes: x if sizes is unset else x * sizes[0]), torch.randn(3), [2])


def by_pattern(config):
    match config:
        case Config(value):
            return value


TEMPLATE = "{0.scale}"
FORMATS = {
    "format": (Config, lambda config: float("{0.scale}".format(config))),  # noqa: UP030, UP032
    "keyword": (Config, lambda config: float("{c.scale:.2f}".format(c=config))),  # noqa: UP032
    "format_map": (Config, lambda config: float("{c.scale}".format_map({"c": config}))),
    "template": (Config, lambda config: float(TEMPLATE.format(config))),
    "unbound": (Config, lambda config: float(str.format(TEMPLATE, config))),
    "map": (Config, lambda config: float(*map(TEMPLATE.format, [config]))),
    "partial": (Config, lambda config: float(functools.partial(TEMPLATE.format, config)())),
    "pattern": (Config, by_pattern),
    "vars_as_a_callback": (Config, lambda config: len(json.dumps(config, default=vars))),
    "equality": (types.SimpleNamespace, lambda config: 1 + (config == REFERENCE)),
    "f_string": (types.SimpleNamespace, lambda config: len(f"{config}")),
    "percent": (types.SimpleNamespace, lambda config: len("%s" % config)),  # noqa: UP031
    "repr": (types.SimpleNamespace, lambda config: len(repr(config))),
}
REFERENCE = types.SimpleNamespace(scale=2.0)


@pytest.mark.parametrize("kind", FORMATS)
def test_an_attribute_that_only_compiled_code_reads_takes_effect(kind):
    make, read = FORMATS[kind]
    config = make()
    fast = kiln.compile(lambda x: x * read(config))
    for config.scale in (2.0, 3.25):
        assert_as_eager(fast, torch.randn(3))


@pytest.mark.parametrize("read", [lambda node: float(node.text), len], ids=["attribute", "operator"])
def test_the_state_of_an_extension_type_takes_effect(read):
    node, x = ET.Element("scale"), torch.randn(3)
    fast = kiln.compile(lambda x: x * read(node))
    with ignoring(kiln.FallbackWarning):
        for node.text in ("2", "3", "4"):
            node.append(ET.Element("child"))
            assert_close(fast(x), x * read(node))


LIBRARY_STATE = {
    "hash": (hashlib.md5, lambda one: one.update(b"a"), lambda one: one.digest()[0]),
    "file": (io.StringIO, lambda one: one.close(), lambda one: 1 + one.closed),
    "error": (lambda: ValueError(2), lambda one: setattr(one, "args", (3,)), lambda one: one.args[0]),
    "context": (decimal.Context, lambda one: setattr(one, "prec", 3), lambda one: one.prec),
}


@pytest.mark.parametrize("kind", LIBRARY_STATE)
def test_the_state_of_an_extension_type_of_the_standard_library_takes_effect(kind):
    make, change, read = LIBRARY_STATE[kind]
    state, x = make(), torch.randn(3)
    fast = kiln.compile(lambda x: x * read(state))
    with ignoring(kiln.FallbackWarning):
        fast(x)
        change(state)
        assert_close(fast(x), x * read(state))


def test_a_model_that_reads_a_tokenizers_encodings_runs_the_original():
    transformers = pytest.importorskip("transformers")

    def batch(word):
        encoded = transformers.BatchEncoding({"input_ids": torch.ones(1, 2)})
        encoded._encodings = [types.SimpleNamespace(word_ids=[word])]
        return (encoded,)

    assert_follows(lambda encoded: encoded["input_ids"] * encoded.word_ids()[0], batch(2), batch(3))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.storage_offset(),
        lambda x: x[1:].storage_offset(),
        lambda x: torch.Tensor.storage_offset(x),
        lambda x: operator.methodcaller("storage_offset")(x),
        lambda x: x.untyped_storage().nbytes(),
        lambda x: x._base.numel(),
        lambda x: x._base.sum(),
        lambda x: x.const_data_ptr() % 64,
    ],
)
def test_where_an_argument_lies_in_its_storage_takes_effect(read):
    first, second = torch.randn(8), torch.randn(12)
    assert_follows(lambda x: x * read(x), (first[:3],), (first[2:5],), (second[1:4],), (torch.randn(8)[:3],))


def test_where_a_weight_lies_in_its_storage_takes_effect():
    memory = torch.randn(8)
    weight = memory[:3]
    fast = kiln.compile(lambda x: x * weight.storage_offset())
    for start in (1, 2):
        weight.data = memory[start : start + 3]
        assert_as_eager(fast, torch.randn(3))


@pytest.mark.parametrize("work", [lambda x: x.sum(), lambda x: x.sum().item()], ids=["tensor", "number"])
def test_a_number_from_a_pool_of_threads_is_never_an_earlier_calls(work):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert_follows(lambda x: x * pool.submit(work, x).result(), (torch.randn(3),), (torch.randn(3),))


@pytest.mark.parametrize("make", [queue.Queue, queue.SimpleQueue])
def test_a_number_from_a_waiting_thread_is_never_an_earlier_calls(make):
    requests, answers = make(), make()

    def serve():
        while (x := requests.get()) is not None:
            answers.put(x.sum().item())

    worker = threading.Thread(target=serve)
    worker.start()
    try:
        assert_follows(lambda x: (requests.put(x), x * answers.get())[1], (torch.randn(3),), (torch.randn(3),))
    finally:
        requests.put(None)
        worker.join()


def test_a_stored_state_of_the_generator_is_set_on_every_call():
    torch.rand(5)
    state = torch.get_rng_state()
    torch.rand(5)

    def step(x):
        torch.set_rng_state(state)
        return x + torch.rand(3)

    assert_follows(step, (torch.randn(3),), (torch.randn(3),))


def test_a_precision_setting_that_forward_reads_takes_effect(monkeypatch):
    fast = kiln.compile(lambda x: x * (2 if torch.backends.cuda.matmul.fp32_precision == "tf32" else 3))
    for precision in ("ieee", "tf32"):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        assert_as_eager(fast, torch.randn(3))


def test_a_list_of_the_models_own_is_returned_itself():
    labels = ["cat", "dog"]
    fast = kiln.compile(lambda x: {"scores": x + 1, "labels": labels})
    fast(torch.randn(2))
    with compiled_calls(fast):
        assert fast(torch.randn(2))["labels"] is labels


def test_a_tuple_that_outlives_the_call_holds_a_real_float():
    kept = []

    def step(x, f):
        if f > 1:
            kept.append((f, type(f)))
        return x * f

    assert_follows(step, *((torch.randn(3), f) for f in (0.5, 0.7, 1.5)))
    assert {(type(f), seen) for f, seen in kept} == {(float, float)}


def test_an_error_that_only_a_stand_in_for_a_float_causes_does_not_steer_the_model():
    def step(x, f):
        try:
            return x * len(float.hex(f))
        except TypeError:
            return x * 0

    assert_follows(step, *((torch.randn(3), f) for f in (0.5, 0.7, 1.5)))


class Attending(nn.Module):
    def forward(self, query, key):
        return query * 2 if key is query else query + 3 * key


class Adding(nn.Module):
    def forward(self, query, key, mask=None):
        if query.dtype is not key.dtype or type(query) is not type(key):
            raise TypeError
        return query + 3 * key if mask is None else query * mask


def test_a_file_refuses_one_tensor_twice_where_the_model_tests_for_that():
    x, y = torch.randn(3), torch.randn(3)
    fast = kiln.compile(Attending().eval(), example_inputs=(torch.randn(3), torch.randn(3)))
    bare = kiln.load(saved(fast))
    with compiled_calls(bare):
        assert_close(bare(x, y), x + 3 * y)
    with pytest.raises(kiln.InputMismatch, match="`is`"):
        bare(x, x)
    fast(y, y)
    assert_close(kiln.load(saved(fast))(x, x), x * 2)


def test_a_file_with_ranges_refuses_one_tensor_twice_where_the_model_tests_for_that():
    size = torch.export.Dim("size", max=9)
    example = (torch.randn(3), torch.randn(3))
    fast = kiln.compile(Attending().eval(), example_inputs=example, dynamic_shapes=({0: size}, {0: size}))
    x = torch.randn(5)
    with pytest.raises(kiln.InputMismatch):
        kiln.load(saved(fast))(x, x)
    assert_close(fast(x, x), x * 2)


def test_a_file_takes_one_tensor_twice_where_the_model_does_not_ask():
    bare = kiln.load(saved(kiln.compile(Adding().eval(), example_inputs=(torch.randn(3), torch.randn(3)))))
    x = torch.randn(3)
    with compiled_calls(bare):
        assert_close(bare(x, x), x * 4)


def test_a_warning_that_becomes_an_error_is_raised():
    def step(x):
        warnings.warn("old", DeprecationWarning, stacklevel=1)
        return x + 1

    fast = kiln.compile(step)
    with ignoring(DeprecationWarning):
        assert_as_eager(fast, torch.randn(3))
    with warnings.catch_warnings(action="error", category=DeprecationWarning), pytest.raises(DeprecationWarning):
        fast(torch.randn(3))
