"""What a code object can name, read from its instructions."""

import dis
import functools
import itertools
from dataclasses import dataclass
from types import CodeType, FrameType

_GLOBAL_OPS = frozenset({"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"})
_SINGLE_LOADS = frozenset({"LOAD_CONST", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"})
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF")
_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
_NO_TENSORS = ("dtype", "device", "layout", "__class__")
_INSPECTORS = frozenset("eq ne __eq__ __ne__ contains index count str repr ascii format format_map".split())
# The plain instructions that the compiler's short forms stand for.
_PLAIN_FORMS = {
    "EXTENDED_ARG": (),
    "LOAD_SMALL_INT": ("LOAD_CONST",),
    "LOAD_FAST_CHECK": ("LOAD_FAST",),
    "LOAD_FAST_BORROW": ("LOAD_FAST",),
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}


@dataclass(frozen=True)
class Names:
    # Includes string constants, any of which may reach `getattr`.
    attributes: frozenset[str]
    # Those that it names only as `self.name`.
    of_self: frozenset[str]
    globals: frozenset[str]
    # With their leading dots.
    imports: tuple[str, ...]
    # It uses `is` on something other than a constant.
    tests_identity: bool
    # For each `is` that could have two of the call's arguments on its sides: the two parameters that it compares, or
    # None where it compares something else.
    compared_pairs: frozenset[tuple[str, str] | None]
    # It may compare or format an object whole.
    inspects_objects: bool
    # It reads attributes without naming them: by a class pattern's positions, or by passing `vars` for others to call.
    reads_unnamed: bool
    # The attributes that it assigns after reading them for more than a test for None, as with a running maximum.
    updated: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    plain: list[dis.Instruction] = []
    for instruction in dis.get_instructions(code):
        names = _PLAIN_FORMS.get(instruction.opname, (instruction.opname,))
        values = instruction.argval if len(names) == 2 else (instruction.argval,)
        plain += (instruction._replace(opname=name, argval=value) for name, value in zip(names, values, strict=False))
    return tuple(plain)


@functools.lru_cache(maxsize=4096)
def names_read_in(code: CodeType) -> frozenset[str]:
    """The attributes and globals that it may read, and not only assign."""
    loads = (one.argval for one in _instructions(code) if one.opcode in dis.hasname and "STORE" not in one.opname)
    constants = (item for one in code.co_consts for item in (one if isinstance(one, tuple | frozenset) else (one,)))
    return frozenset(loads).union(item for item in constants if isinstance(item, str))


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    attributes: set[str] = set()
    of_self: set[str] = set()
    global_names, imports = set(), []
    instructions = _instructions(code)
    for index, instruction in enumerate(instructions):
        if instruction.opname in _GLOBAL_OPS:
            global_names.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            imports.append("." * instructions[index - 2].argval + instruction.argval)
        elif instruction.opcode in dis.hasname:
            owner = instructions[index - 1]
            is_of_self = owner.opname in _LOCAL_LOADS and owner.argval == "self"
            (of_self if is_of_self and not instruction.is_jump_target else attributes).add(instruction.argval)
    for constant in code.co_consts:
        items = constant if isinstance(constant, tuple | frozenset) else (constant,)
        attributes.update(item for item in items if isinstance(item, str) and item.isidentifier())
    comparisons = [
        index
        for index in range(2, len(instructions))
        if instructions[index].opname in _COMPARISONS and not _follows_constant(instructions, index)
    ]
    tests = [index for index in comparisons if instructions[index].opname == "IS_OP"]
    formats = any(one.opname.startswith("FORMAT_") or one.argrepr == "%" for one in instructions)
    return Names(
        frozenset(attributes | of_self),
        frozenset(of_self - attributes),
        frozenset(global_names),
        tuple(imports),
        bool(tests),
        frozenset(
            _compared_parameters(code, index) for index in tests if not _compares_with_state(instructions, index)
        ),
        len(comparisons) > len(tests) or formats or not _INSPECTORS.isdisjoint(attributes | global_names),
        any(map(_reads_unnamed, instructions)),
        _updated_attributes(instructions),
    )


def _reads_unnamed(instruction: dis.Instruction) -> bool:
    if (instruction.opname, instruction.argval) == ("LOAD_GLOBAL", "vars"):
        return not (instruction.arg or 0) & 1  # The lowest bit is set where the global is about to be called.
    return instruction.opname == "MATCH_CLASS" and bool(instruction.arg)


def _updated_attributes(instructions: tuple[dis.Instruction, ...]) -> frozenset[str]:
    read, updated = set(), set()
    for one, following in itertools.pairwise(instructions):
        if one.opname == "LOAD_ATTR" and not following.opname.endswith("_NONE"):
            read.add(one.argval)
        elif one.opname == "STORE_ATTR" and one.argval in read:
            updated.add(one.argval)
    return frozenset(updated)


def _follows_constant(instructions: tuple[dis.Instruction, ...], index: int) -> bool:
    return instructions[index - 1].opname == "LOAD_CONST" and not instructions[index].is_jump_target


def _compares_with_state(instructions: tuple[dis.Instruction, ...], index: int) -> bool:
    """Whether a side of the comparison at `index` is a global, an attribute of one or of `self`, or no tensor."""

    def is_state(last: int) -> bool:
        if instructions[last].opname == "CALL":
            return instructions[last - 2].argval == "type" and instructions[last - 1].opname in _LOCAL_LOADS
        if instructions[last].opname == "LOAD_ATTR" and instructions[last].argval in _NO_TENSORS:
            return True
        while instructions[last].opname == "LOAD_ATTR":
            last -= 1
        return instructions[last].opname == "LOAD_GLOBAL" or instructions[last].argval == "self"

    return is_state(index - 1) or (instructions[index - 1].opname in _LOCAL_LOADS and is_state(index - 2))


def _compared_parameters(code: CodeType, index: int) -> tuple[str, str] | None:
    instructions = _instructions(code)
    left, right = instructions[index - 2 : index]
    stored = {instruction.argval for instruction in instructions if instruction.opname in ("STORE_FAST", "STORE_DEREF")}
    are_plain = all(side.opname in _LOCAL_LOADS and side.argval not in stored for side in (left, right))
    return (left.argval, right.argval) if are_plain and not right.is_jump_target else None


def has_arguments(frame: FrameType, offset: int) -> bool:
    """Whether the call at `offset` may be given any."""
    return not any(
        one.offset == offset and (one.opname, one.argval) == ("CALL", 0) for one in _instructions(frame.f_code)
    )


def string_argument(frame: FrameType, offset: int, position: int) -> str | None:
    """The string that the call at `offset` is about to be given at `position`, where the instructions show it.

    A position of -1 is the last.
    """
    name = _load_of_argument(frame.f_code, offset, position)
    value = None
    if name and name.opname == "LOAD_CONST":
        value = name.argval
    elif name and name.opname in _LOCAL_LOADS:
        value = frame.f_locals.get(name.argval)
    return value if isinstance(value, str) else None


@functools.lru_cache(maxsize=4096)
def _load_of_argument(code: CodeType, offset: int, position: int) -> dis.Instruction | None:
    instructions = _instructions(code)
    index = next((index for index, instruction in enumerate(instructions) if instruction.offset == offset), None)
    if index is None or instructions[index].opname != "CALL" or instructions[index].argval <= max(position, 0):
        return None
    count = instructions[index].argval
    name, *rest = instructions[index - count + position % count : index + 1]
    if any(later.is_jump_target for later in rest) or any(load.opname not in _SINGLE_LOADS for load in rest[:-1]):
        return None
    return name


def assignment_after(frame: FrameType, offset: int) -> tuple[str, int] | None:
    """Where the result of the call at `offset` goes straight into a local: its name, and the offset that comes next."""
    later = [instruction for instruction in _instructions(frame.f_code) if instruction.offset >= offset][:3]
    if [instruction.opname for instruction in later[:2]] != ["CALL", "STORE_FAST"]:
        return None
    _, store, following = later
    # Nothing can come between the two halves of a short form.
    return (store.argval, following.offset) if following.offset != store.offset else None


def line_naming(code: CodeType, name: str, *, store: bool) -> int | None:
    """The first line of `code` that assigns to `name`, or with `store=False` that mentions it."""
    for instruction in _instructions(code):
        mentions = isinstance(instruction.argval, str) and instruction.argval == name
        if mentions and instruction.positions and (not store or instruction.opname.startswith(("STORE", "DELETE"))):
            return instruction.positions.lineno
    return None
