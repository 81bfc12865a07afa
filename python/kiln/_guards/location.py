"""Finds the user's own line among those of kiln, PyTorch and Python."""

import os
import sys
from types import CodeType, FrameType

import torch

KILN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_PYTHON_FOLDER = os.path.dirname(os.__file__) + os.sep


def is_users(code: CodeType) -> bool:
    path = code.co_filename
    in_python = path.startswith((_PYTHON_FOLDER, "<frozen")) and "-packages" not in path
    return not in_python and not path.startswith((KILN_FOLDER, _TORCH_FOLDER))


def _users_frame(frame: FrameType | None) -> tuple[FrameType | None, int]:
    depth = 0
    while frame is not None and not is_users(frame.f_code):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def users_line() -> str:
    """The innermost line of the user's that is running, as "file:line"."""
    frame, _ = _users_frame(sys._getframe())
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def users_stack_level() -> int:
    """The `stacklevel` with which the caller's warning points at the user's line."""
    return _users_frame(sys._getframe(1))[1] + 1
