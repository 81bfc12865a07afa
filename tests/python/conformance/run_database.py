"""Runs PyTorch's `op_db` or `module_db` through `kiln.compile`, and prints how the samples ran.

Each sample is traced, called again with other values, saved, loaded without its original, and called once more.
With `--gradients` each call goes backward too, and it is the backward pass that counts as compiled or not.
"""

import argparse
import contextlib
import copy
import dataclasses
import faulthandler
import json
import multiprocessing
import re
import sys
import warnings
from collections import Counter, defaultdict, deque
from pathlib import Path

import samples
import torch
from agreement import assert_same_outcome, observe, reference_for, reloaded
from gradients import Differentiated

import kiln

DATABASES = {
    "op_db": (samples.operators, samples.operator_samples, ["float32", "int64", "bool"]),
    "module_db": (samples.modules, samples.module_samples, ["float32"]),
}
KINDS = ["generated", "with ATen steps", "fell back", "skipped", "failed"]
GENERATED, WITH_ATEN, FELL_BACK, SKIPPED, FAILED = KINDS
SECONDS_FOR_AN_ENTRY = 1800


@dataclasses.dataclass
class Verdict:
    kind: str
    # Why it fell back, was skipped or failed, or the ops that ATen ran.
    reason: str = ""
    # Whether the plan of a generated one has any kernel: it may only make views.
    computes: bool = False
    # The ops that had to be added to the allowlist before its file would load.
    allowed_ops: tuple[str, ...] = ()


def judge(sample):
    eager = _twin(sample.function)
    fast = kiln.compile(sample.function)

    def compare(wrapper, tensors):
        before = _twin(eager)
        want = observe(eager, tensors)
        assert_same_outcome(observe(wrapper, tensors), want, reference_for(before, tensors), sample.has_defined_values)
        if isinstance(eager, torch.nn.Module):
            torch.testing.assert_close(wrapper.state_dict(), eager.state_dict(), equal_nan=True)
        return want

    first = compare(fast, sample.tensors)
    if first.error is not None:
        return Verdict(SKIPPED, f"eager raises {type(first.error).__name__}, and so does kiln")
    second = compare(fast, sample.other_tensors)
    report = kiln.explain(fast)
    if report.fallback_calls or not report.compilations:
        reason = report.fallback_reasons[0] if report.fallback_reasons else "its first calls do not settle"
        return Verdict(FELL_BACK, re.sub(r" \(\S+:\d+.*", "", reason))
    assert report.compiled_calls or report.traces > 1 or second.error, "no plan ran"

    loaded, allowed = _reloaded_with_any_op(fast)
    if report.traces > 1 and "num_batches_tracked" in " ".join(getattr(loaded, "state_dict", dict)()):
        assert isinstance(observe(loaded, sample.other_tensors).error, kiln.InputMismatch)
        return Verdict(SKIPPED, "it branches on its count of calls, so without its original it raises InputMismatch")
    compare(loaded, sample.other_tensors if second.error is None else sample.tensors)
    assert kiln.explain(loaded).fallback_calls == 0, kiln.explain(loaded)
    if report.aten_ops:
        return Verdict(WITH_ATEN, " ".join(report.aten_ops), allowed_ops=allowed)
    return Verdict(GENERATED, computes=_has_new_memory(first))


def judge_gradients(sample):
    eager = _twin(sample.function)
    fast = kiln.compile(sample.function)
    for tensors in (sample.tensors, sample.tensors, sample.other_tensors):
        reference = reference_for(Differentiated(_twin(eager), sample.wanted), tensors)
        want = observe(Differentiated(eager, sample.wanted), tensors)
        got = observe(Differentiated(fast, sample.wanted), tensors)
        assert_same_outcome(got, want, reference, sample.has_defined_values)
        if isinstance(eager, torch.nn.Module):
            torch.testing.assert_close(fast.state_dict(), eager.state_dict(), equal_nan=True)
        if want.error is not None:
            return Verdict(SKIPPED, f"eager raises {type(want.error).__name__}, and so does kiln")
    if not any(want.result[0]):
        return Verdict(SKIPPED, "no result has a gradient")
    report = kiln.explain(fast)
    if not report.compiled_backward_passes:
        reason = next(iter([*report.fallback_reasons, *report.follow_reasons]), "its backward pass is replayed")
        return Verdict(FELL_BACK, re.sub(r" \(\S+:\d+.*", "", reason))
    if report.aten_ops:
        return Verdict(WITH_ATEN, " ".join(report.aten_ops))
    return Verdict(GENERATED, computes=True)


def _reloaded_with_any_op(fast):
    try:
        return reloaded(fast), ()
    except kiln.FormatError as error:
        refused = re.search(r"the op '(\w+::\w+).*allowlist", str(error))
        if refused is None:
            raise
    kiln.allow_op(refused[1])
    loaded, allowed = _reloaded_with_any_op(fast)
    return loaded, (refused[1], *allowed)


def _twin(function):
    return copy.deepcopy(function) if isinstance(function, torch.nn.Module) else function


def _has_new_memory(outcome):
    given = {tensor.untyped_storage()._cdata for tensor in outcome.arguments}
    tensors = (value for value in outcome.values() if isinstance(value, torch.Tensor))
    return any(tensor.numel() and tensor.untyped_storage()._cdata not in given for tensor in tensors)


def judge_entry(samples_of, entry, choices):
    for choice in choices:
        for sample in samples_of(entry, choice):
            try:
                verdict = judge_gradients(sample) if choice.gradients else judge(sample)
            except Exception as error:
                verdict = Verdict(FAILED, f"{sample.description}: {type(error).__name__}: {error}")
            yield str(choice.dtype).removeprefix("torch."), verdict


def judge_in_child(samples_of, entries, choices):
    """Yields each entry's name, and its samples' dtypes and verdicts. After a crash, another child takes the rest."""

    def work(pending, pipe):
        for _, entry in pending:
            faulthandler.dump_traceback_later(SECONDS_FOR_AN_ENTRY, exit=True)
            pipe.send(list(judge_entry(samples_of, entry, choices)))

    context = multiprocessing.get_context("fork")
    pending = deque(entries)
    while pending:
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(pending, writer), daemon=True)
        child.start()
        writer.close()
        with contextlib.suppress(EOFError):
            while pending:
                verdicts = reader.recv()
                yield pending.popleft()[0], verdicts
        child.join()
        if pending:
            yield pending.popleft()[0], [("any", Verdict(FAILED, f"the process ended with status {child.exitcode}"))]


class Tally:
    def __init__(self):
        self.counts = defaultdict(Counter)
        self.reasons = defaultdict(lambda: defaultdict(Counter))
        # The entries of which every float32 sample that has elements ran without ATen, and those of them with kernels.
        self.generated, self.computing = [], []
        self.allowed_ops = []

    def add(self, name, verdicts):
        for dtype, verdict in verdicts:
            self.counts[dtype][verdict.kind] += 1
            self.reasons[verdict.kind][verdict.reason][name] += 1
            self.allowed_ops += verdict.allowed_ops
            if verdict.kind == FAILED:
                print(f"FAILED {name} {verdict.reason}", flush=True)
        ran = [verdict for dtype, verdict in verdicts if dtype == "float32" and verdict.kind != SKIPPED]
        if ran and all(verdict.kind == GENERATED for verdict in ran):
            self.generated.append(name)
            self.computing += [name] if any(verdict.computes for verdict in ran) else []

    def lines(self):
        yield " " * 8 + "".join(f"{kind:>17}" for kind in KINDS)
        for dtype, counts in self.counts.items():
            yield f"{dtype:8}" + "".join(f"{counts[kind]:17}" for kind in KINDS)
        yield (
            f"{len(self.generated)} entries ran every float32 sample as generated code; "
            f"{len(self.computing)} of them compute, and the others make views"
        )
        if self.allowed_ops:
            yield f"loaded only after kiln.allow_op: {', '.join(sorted(set(self.allowed_ops)))}"
        for kind in (FELL_BACK, SKIPPED):
            for reason, names in self.reasons[kind].items():
                yield f"{kind}, {names.total()}: {reason}: {', '.join(names)}"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", choices=DATABASES)
    parser.add_argument("--only", default="", metavar="REGEX", help="the entries whose names match")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="every Nth entry")
    parser.add_argument("--samples", type=int, metavar="N", help="at most N samples of an entry in each dtype")
    parser.add_argument("--dtypes", nargs="+", metavar="NAME")
    parser.add_argument("--in-place", action="store_true", help="the operators' in-place forms")
    parser.add_argument("--thorough", action="store_true", help="the reference inputs, with extreme values")
    parser.add_argument("--gradients", action="store_true", help="compare gradients, by default in float32 alone")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the counts there too")
    return parser.parse_args()


def main():
    options = parse_arguments()
    entries, samples_of, dtypes = DATABASES[options.database]
    choices = [
        samples.Choice(getattr(torch, dtype), options.samples, options.in_place, options.thorough, options.gradients)
        for dtype in options.dtypes or (["float32"] if options.gradients else dtypes)
    ]
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(options.gradients)
    torch.set_num_threads(1)

    tally = Tally()
    chosen = [(name, entry) for name, entry in entries().items() if re.search(options.only, name)]
    for name, verdicts in judge_in_child(samples_of, chosen[:: options.every], choices):
        tally.add(name, verdicts)
    print("\n".join(tally.lines()))
    if options.json:
        options.json.write_text(json.dumps(vars(tally), indent=1))
    return bool(tally.reasons[FAILED])


if __name__ == "__main__":
    sys.exit(main())
