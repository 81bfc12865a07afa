"""Measures what it costs to refuse files that were built to sit just inside the format's limits."""

import resource
import struct
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import kiln

from ..support.arguments import Parser
from ..support.machine import in_new_process, memory_bytes

# Just under those of serialize/support/limits.h.
OPCODES = 3_999_000
JSON_VALUES = 3_999_000
PROGRAM_BYTES = (64 << 20) - 2000
TENSORS = 99_990
ZIP_ENTRIES = 199_990
ADDRESS_SPACE_MIB = 4096

HEAD = (
    b'{"written_by":{"kiln":"","torch":""},"modes":"",'
    b'"options":{"frozen_weights":false,"strict":false,"threads":0,"max_plans":1},'
)


def text(value: bytes) -> bytes:
    return b"X" + struct.pack("<I", len(value)) + value


def listed(item: bytes, count: int) -> bytes:
    return b"[" + (item + b",") * (count - 1) + item + b"]"


def saved(program: bytes, weights: bytes = b"") -> bytes:
    items = text(b"kiln_format") + b"K\x01" + text(b"program") + text(program) + text(b"constants") + b"}"
    return b"}(" + items + text(b"state_dict") + b"}(" + weights + b"uu."


def program(nodes: bytes = b"[]", children: bytes = b"[]", name: bytes = b"", rows: bytes = b"[]") -> bytes:
    """Its one trace lacks an output, which is the last thing to be checked."""
    signature = b'{"arguments":{"kind":"tuple"},"inputs":[],"overlaps":[],"modes":"","default_dtype":"float32"}'
    return HEAD + (
        b'"name":"%b","tensors":%b,"traces":[{"symbols":[],"signature":%b,"value_count":1,"inputs":[],"captures":[],'
        b'"nodes":%b,"outputs":[0],"results":{"kind":"tuple","children":[{"kind":"tensor"},'
        b'{"kind":"tuple","children":%b}]},"differentiable":false}]}'
    ) % (name, rows, signature, nodes, children)


def node(argument: bytes) -> bytes:
    return b'{"op":"aten::relu","arguments":[["self",%b]],"results":[]}' % argument


def tensors() -> bytes:
    """With long names and ten dimensions each."""
    storage = b"(" + text(b"storage") + b"ctorch\nFloatStorage\n" + text(b"0") + b"NK\x01tQ"
    first = (
        b"ctorch._utils\n_rebuild_tensor_v2\nq\x01(" + storage + b"K\0(" + b"K\x01" * 10 + b"tq\x02h\x02\x89Ntq\x03R"
    )
    return text(b"a" * 160) + b"q\x04" + first + b"h\x04h\x01h\x03R" * TENSORS


def table() -> bytes:
    row = b'{"name":"%0150d.w","kind":"buffer","requires_grad":false}'
    return b"[" + b",".join(row % number for number in range(TENSORS)) + b"]"


def trees() -> bytes:
    return listed(b'{"kind":"list"}', JSON_VALUES // 2)


def everything() -> bytes:
    long_tuple = b"(" + b"N" * (OPCODES - 5 * TENSORS) + b"t"
    return long_tuple + saved(program(children=trees(), name=b"a" * (23 << 20)), tensors())


PICKLES: dict[str, Callable[[], bytes]] = {
    "pickle: a long tuple": lambda: b"(" + b"N" * OPCODES + b"t.",
    "pickle: nested tuples": lambda: b"N" + b"\x85" * OPCODES + b".",
    "pickle: tensors": lambda: saved(program(), tensors()),
    "program: spaces": lambda: saved(b"\n" * PROGRAM_BYTES),
    "program: a long string": lambda: saved(program(name=b"a" * PROGRAM_BYTES)),
    "program: unknown keys": lambda: saved(b"{" + b'"abcdefgh":{},' * JSON_VALUES + program()[1:]),
    "program: a long list": lambda: saved(program(listed(node(listed(b"0", JSON_VALUES)), 1))),
    "program: nodes": lambda: saved(program(listed(node(listed(b"[0]", 4)), 249_000))),
    "program: trees": lambda: saved(program(children=trees())),
    "program: tensors": lambda: saved(program(rows=table())),
    "all limits at once": everything,
}


def write(path: Path, case: str) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("data.pkl", PICKLES[case]())
        archive.writestr("data/0", bytes(4))
        for number in range(ZIP_ENTRIES if PICKLES[case] is everything else 0):
            archive.writestr(f"{number:0110}", b"", zipfile.ZIP_STORED)


def refuse(path: Path, case: str) -> None:
    cap = memory_bytes("VmSize") + (ADDRESS_SPACE_MIB << 20)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    before, start = memory_bytes("VmRSS"), time.perf_counter()
    try:
        kiln.load(path)
    except kiln.FormatError as error:
        seconds, megabytes = time.perf_counter() - start, (memory_bytes("VmHWM") - before) / 2**20
        cause = str(error).rpartition(": ")[2]
        print(f"{case:24}{path.stat().st_size >> 10:7} KiB{seconds:6.2f} s{megabytes:5.0f} MiB  {cause[:60]}")
    else:
        raise SystemExit(f"{case}: the file was accepted")


def main(parser: Parser) -> None:
    parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for case in PICKLES:
            # Each in a process of its own, so that no load finds memory that was freed earlier.
            for step in (write, refuse):
                in_new_process("fork", step, Path(folder, "a.pt"), case)
