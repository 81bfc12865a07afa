"""Gives a file what `kiln::Generator` needs: traces that are confirmed for a few sizes, and the model's settings."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from transformers import GenerationConfig

from .. import _C
from .adapter import Adapter
from .backing import tier_for
from .rehearsing import Arguments, Refused, Rehearsed

# A prompt goes through in blocks of these sizes.
_BLOCKS = (2, 4, 8, 16, 32, 64, 128)
_LONGEST = 32768
# For a model with an encoder, whose sizes multiply.
_LONGEST_PAIR = 1024
_DEFAULTS = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}
_LIMITS = ("min_new_tokens", "max_new_tokens", "max_length")
# These change the tokens, and the generator lacks them. Each has the value that turns it off.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("guidance_scale",), 1),
    **dict.fromkeys(
        "bad_words_ids sequence_bias forced_bos_token_id forced_eos_token_id suppress_tokens begin_suppress_tokens "
        "exponential_decay_length_penalty watermarking_config stop_strings dola_layers top_h max_time".split()
    ),
}


def add_generation(adapter: Adapter, state: _C.State) -> str:
    """Returns why it cannot, as a clause, or nothing."""
    try:
        generation = _settings(adapter)
        with torch.inference_mode(False), torch.no_grad():
            hosts = _record_pairs(adapter) if adapter.step.has_encoder else _record_blocks(adapter)
    except Refused as refusal:
        return str(refusal)
    for name, host in hosts.items():
        recorded = host.snapshot()
        traces = _C.traces_of(recorded)
        for trace in traces:
            if trace.symbols or not any(
                other.symbols and other.takes_shapes(trace.seen_shapes()[0]) for other in traces
            ):
                _C.adopt_trace(state, recorded, trace, name)
    generation.cache_tensors = len(adapter.step.layout.dtypes)
    state.methods, state.generation = [*state.methods, *hosts], generation
    return ""


def _settings(adapter: Adapter) -> _C.Generation:
    if not adapter.reads_tokens:
        raise Refused(f"it reads {adapter.model.main_input_name}, and a file's generator takes only token ids")
    config, generation = adapter.model.generation_config, _C.Generation()
    for name, off in _UNSUPPORTED.items():
        if getattr(config, name, None) not in (None, off, []):
            raise Refused(f"its generation_config sets {name}, which a file's generator lacks")
    for name, default in _DEFAULTS.items():
        setattr(generation, name, default if getattr(config, name) is None else getattr(config, name))
    for name in _LIMITS:
        is_set = getattr(config, name) != getattr(GenerationConfig(), name)
        setattr(generation, name, getattr(config, name) if is_set else 0)
    generation.vocabulary = adapter.model.get_input_embeddings().weight.shape[0]
    generation.stop_tokens = torch.tensor([] if config.eos_token_id is None else config.eos_token_id).flatten().tolist()
    generation.pad_token = _first(config.pad_token_id, *generation.stop_tokens, 0)
    if adapter.step.has_encoder:
        generation.start_token = _first(config.decoder_start_token_id, config.bos_token_id, generation.pad_token)
    return generation


def _first(*tokens: Any) -> int:
    return int(next(token for token in tokens if token is not None))


def _record_blocks(adapter: Adapter) -> dict[str, _C.Dispatcher]:
    adapter.check({})
    longest = min(adapter.longest, _LONGEST)

    def call(count: int, capacity: int) -> Arguments:
        # A rehearsal touches little of a large cache, which then takes no memory.
        buffers = adapter.step.layout.buffers(capacity, 1, filled=capacity <= _BLOCKS[-1])
        return _ids(count), torch.tensor(capacity - count), *buffers

    first, later = (_calls_of(adapter, one) for one in (adapter.step.begin_from_file, adapter.step.run_from_file))
    _rehearse_all(first, call, ((count, count) for count in (*_BLOCKS, 1) if count <= longest))
    _rehearse_all(later, call, ((1, capacity) for capacity in _tiers(longest)))
    sizes = _grid(_BLOCKS, _doublings(64, longest))
    _rehearse_all(later, call, ((count, capacity) for count, capacity in sizes if count < capacity))
    return {_C.Generation.BEGIN: first.host, _C.Generation.STEP: later.host}


def _record_pairs(adapter: Adapter) -> dict[str, _C.Dispatcher]:
    step, longest = adapter.step, min(adapter.longest, _LONGEST_PAIR)
    lengths, capacities = _doublings(16, longest), _doublings(64, longest)

    def source(length: int) -> Arguments:
        return _ids(length), (torch.arange(length) < length - 1).long().unsqueeze(0)

    encoder = _calls_of(adapter, step.encode_from_file)
    _rehearse_all(encoder, source, ((length,) for length in lengths))
    (states,) = step.encode_from_file(*source(lengths[0]))
    adapter.check({"encoder_outputs": (states,)})

    def first_call(length: int, capacity: int = 1) -> Arguments:
        encoded = states.new_zeros(1, length, states.shape[2]), source(length)[1]
        return _ids(1), torch.tensor(capacity - 1), *step.layout.buffers(capacity, 1), *encoded

    def later_call(length: int, capacity: int) -> Arguments:
        return *first_call(length, capacity), *(one.new_zeros(1, one.shape[1], length, one.shape[3]) for one in cross)

    first, later = _calls_of(adapter, step.begin_from_file), _calls_of(adapter, step.run_from_file)
    _rehearse_all(first, first_call, ((length,) for length in lengths))
    _, *cross = step.begin_from_file(*first_call(lengths[0]))
    _rehearse_all(later, later_call, _grid(lengths, capacities))
    return {_C.Generation.ENCODE: encoder.host, _C.Generation.BEGIN: first.host, _C.Generation.STEP: later.host}


def _calls_of(adapter: Adapter, function: Callable[..., Any]) -> Rehearsed:
    return Rehearsed(adapter.new_host(function, _C.Commons()))


def _rehearse_all(calls: Rehearsed, call: Callable[..., Arguments], sizes: Iterable[tuple[int, ...]]) -> None:
    every = list(sizes)
    # The first run may fill a cache somewhere. It then has a guard of its own, and the fitted trace leaves it out.
    for one in every + every[:1]:
        calls.rehearse(call(*one))


def _ids(count: int) -> torch.Tensor:
    return torch.ones(1, count, dtype=torch.int64)


def _tiers(longest: int) -> Iterator[int]:
    capacity = 0
    while capacity < longest:
        yield (capacity := tier_for(capacity + 1, longest))


def _doublings(least: int, most: int) -> list[int]:
    return [*itertools.takewhile(lambda size: size < most, (least << shift for shift in itertools.count())), most]


def _grid(rows: Iterable[int], columns: Iterable[int]) -> list[tuple[int, int]]:
    """All pairs. Formulas are fitted to the first three, so in those neither size follows from the other."""
    pairs = list(itertools.product(enumerate(rows), enumerate(columns)))
    pairs.sort(key=lambda pair: (pair[0][0], pair[1][0]) not in ((0, 0), (1, 2), (2, 1)))
    return [(row, column) for (_, row), (_, column) in pairs]
