"""Seeded random programs over views, in-place writes, broadcasts, reductions and mixed dtypes.

Every value is a small whole number, so no order of summing changes it, and a comparison or a cast cannot tip the other
way. Ops that round come last, where nothing depends on them.
"""

import copy
import math
import random

import torch

DTYPES = [torch.float32] * 4 + [torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool]
SIZES = [1, 2, 3, 4, 6, 8, 15, 16, 17, 33, 65]
MOST_ELEMENTS = 40_000
LARGEST_VALUE = 2000

# `a`, `b` and `c` are earlier values. `d` and `e` are dimensions of `a`, and `i` is an index along `d`.
# `index` is a few more, which may repeat.
VIEWS = [
    "{a}.transpose({d}, {e})",
    "{a}.movedim({d}, {e})",
    "{a}.select({d}, {i})",
    "{a}.narrow({d}, {i}, {length})",
    "{a}[{colons}{i}::{step}]",
    "{a}.unsqueeze({d})",
    "{a}.squeeze()",
    "{a}.flatten({d})",
    "{a}.reshape({factor}, -1)",
    "{a}.unsqueeze({d}).expand({expanded})",
    "{a}.diagonal(0, {d}, {e})",
    "{a}.unfold({d}, {length}, {step})",
    "{a}.chunk(2, {d})[-1]",
]
WRITES = [
    "{a}.add_({b})",
    "{a}.mul_({n})",
    "{a}.copy_({b})",
    "{a}.clamp_(0, {step})",
    "{a}.masked_fill_({b} > 0, {n})",
    "{a}.select({d}, {i}).fill_({n})",
    "{a}.narrow({d}, {i}, {length}).neg_()",
    "{a}.select({d}, 0).copy_({a}.select({d}, {i}) * 2)",
    "{a}.index_put_(({a} > {n},), {a}.new_ones(()))",
    "{a}.cumsum_({d})",
    "{a}.index_add_({d}, {index}, {a}.index_select({d}, {index}.flip(0)))",
    "{a}.index_copy_({d}, {index}, {a}.index_select({d}, {index}) * 2)",
    "{a}.index_fill_({d}, {index} - {i}, {step})",
    "{a}.movedim({d}, 0).index_put_(({index},), {a}.amax({d}), accumulate=True)",
    "{a}.scatter_add_({d}, {b}.long() % {a}.size({d}), {c}.to({a}.dtype) * 1)",
]
POINTWISE = [
    "{a} + {b}",
    "{a} - {b}",
    "{a} * {b}",
    "{a} * {n} + 1",
    "{a} > {b}",
    "{a} // {step}",
    "{a} % {step}",
    "{a}.relu()",
    "{a}.to({dtype})",
    "torch.maximum({a}, {b})",
    "torch.where({c} > 0, {a}, {b})",
    "{a} - {a}.amax({d}, keepdim=True)",
    "{a} + {a}.flip({d})",
    "{a} + torch.arange({a}.size(-1))",
]
REDUCTIONS = [
    "{a}.sum()",
    "{a}.sum({d})",
    "{a}.sum(({d}, {e}), keepdim=True)",
    "{a}.amin({d}, keepdim=True)",
    "{a}.argmax({d})",
    "{a}.any({d})",
    "{a}.cumsum({d})",
    "{a}.scatter_reduce({d}, {b}.long() % {a}.size({d}), {c}.to({a}.dtype), 'amin', include_self={n} > 0)",
    "torch.nn.functional.embedding_bag({index}, {a}.float().movedim({d}, 0).flatten(1), torch.arange(2), mode='sum')",
    "{a}.float() @ {b}.float().mT",
    "{a}.float().mT @ {b}.float()",
]
MOVES = [
    "{a}.contiguous()",
    "{a}.clone()",
    "{a}.roll({n}, {d})",
    "{a}.repeat_interleave({step}, {d})",
    "{a}.tril({n})",
    "{a}.sort({d})[0]",
    "{a}.gather({d}, {b}.long() % {a}.size({d}))",
    "{a}[{colons}{b}.long().flatten()[:5] % {a}.size({d})]",
    "torch.cat([{a}, {b}], {d})",
    "torch.stack([{a}, {b}], {d})",
    "torch.nn.functional.pad({a}, ({step}, {n}))",
]
ROUNDING = [
    "{a}.float().softmax({d})",
    "{a}.float().mean({d})",
    "{a}.double().var({d}, correction=0)",
    "({a} / 7).tanh() * {b}.float()",
]


class RandomProgram:
    """`function` takes what `inputs()` gives. `source` is its text. One that `branches` writes more, and then takes one
    of two ways by its values."""

    def __init__(self, seed, steps=14, branches=False):
        self._random = random.Random(seed)
        shape = self._shape()
        self._input_forms = [self._input_form(shape) for _ in range(3)]
        self._values = {f"x{i}": tensor for i, tensor in enumerate(self.inputs())}
        self._lines = [f"def program({', '.join(self._values)}):"]

        kinds = [VIEWS, VIEWS, WRITES, POINTWISE, POINTWISE, REDUCTIONS, MOVES] + [WRITES] * 4 * branches
        for _ in range(steps):
            self._add_step(self._random.choice(kinds))
        if branches:
            self._lines.append("if sum(x.long().sum() for x in (x0, x1, x2)) % 2 == 0: return x0 + 1")
        self._add_step(ROUNDING)
        names = list(self._values)
        self._lines.append(f"return {', '.join(self._random.sample(names, 4) + names[-3:])}")

        self.source = "\n    ".join(self._lines)
        scope = {"torch": torch}
        exec(self.source, scope)
        self.function = scope["program"]

    def inputs(self):
        """New values each time, in the same layouts."""
        tensors = []
        for shape, order, step, dtype in self._input_forms:
            memory = torch.randint(-4, 5, [*(shape[d] for d in order), step])
            memory = memory.abs() if dtype == torch.uint8 else memory
            tensors.append(memory.to(dtype)[..., -1].permute([order.index(d) for d in range(len(order))]))
        return tuple(tensors)

    def _shape(self):
        while True:
            shape = self._random.choices(SIZES, k=self._random.randint(1, 4))
            if math.prod(shape) <= MOST_ELEMENTS:
                return shape

    def _input_form(self, whole):
        choose = self._random
        shape = [1 if choose.random() < 0.15 else size for size in whole]
        order = choose.sample(range(len(shape)), len(shape)) if choose.random() < 0.3 else list(range(len(shape)))
        return shape, order, choose.choice([1, 1, 1, 2, 5]), choose.choice(DTYPES)

    def _add_step(self, templates):
        """Tries until eager accepts one."""
        while True:
            values = copy.deepcopy(self._values) if templates is WRITES else self._values
            expression = self._random.choice(templates).format(**self._operands())
            try:
                value = eval(expression, {"torch": torch}, values)
            except (RuntimeError, IndexError, TypeError):
                continue
            if 0 < value.numel() <= MOST_ELEMENTS and value.dim() <= 6 and value.double().abs().max() <= LARGEST_VALUE:
                name = f"v{len(self._lines)}"
                self._values = values | {name: value}
                self._lines.append(f"{name} = {expression}")
                return

    def _operands(self):
        choose = self._random
        names = list(self._values)
        a, b, c = (choose.choice(names[-3:] if choose.random() < 0.5 else names) for _ in range(3))
        shape = list(self._values[a].shape) or [1]
        d, e = choose.randrange(len(shape)), choose.randrange(len(shape))
        i = choose.randrange(shape[d])
        return {
            **{"a": a, "b": b, "c": c, "d": d, "e": e, "i": i},
            "colons": ":, " * d,
            "dtype": choose.choice([dtype for dtype in DTYPES if dtype != torch.uint8]),
            "expanded": [*shape[:d], 3, *shape[d:]],
            "factor": choose.choice([size for size in SIZES if math.prod(shape) % size == 0]),
            "index": f"({b}.long().flatten()[:3] % {shape[d]})",
            "length": choose.randint(1, shape[d] - i),
            "n": choose.randint(-2, 3),
            "step": choose.randint(1, 3),
        }
