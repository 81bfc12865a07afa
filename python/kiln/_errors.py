"""kiln's errors and warnings. An error of the model's own keeps the type that eager PyTorch gives it."""

import functools
import warnings
from typing import Any

from ._guards.location import users_stack_level


class Error(RuntimeError):
    """The base of kiln's errors."""


class FormatError(Error):
    """A file is damaged, is not kiln's, or was written by a newer kiln."""


class InputMismatch(Error):
    """No stored trace fits a call, and there is no original to trace."""


class NotTraceable(Error):
    """A call would fall back to the original, and `strict=True` forbids that."""


class _FileError(OSError, Error):
    """The system refused to open, read or write a file."""

    def __str__(self) -> str:
        return str(self.strerror)

    def __reduce__(self) -> tuple[Any, ...]:
        return file_error, (self.errno, self.strerror, self.filename), vars(self)


def file_error(number: int, message: str, path: str) -> OSError:
    """A `kiln.Error` that is also the `OSError` which Python raises for that errno, such as `PermissionError`."""
    return _file_error_class(number)(number, message, path)


@functools.cache
def _file_error_class(number: int) -> type[OSError]:
    builtin = type(OSError(number, ""))
    return type(builtin.__name__, (_FileError, builtin), {})


class FallbackWarning(UserWarning):
    """A call ran the original instead of compiled code. It is given once for each cause."""


class SaveWarning(UserWarning):
    """What was saved or loaded lacks something that the wrapper had."""


# Tracebacks and pickles give the names that users import.
for _public in (Error, FormatError, InputMismatch, NotTraceable, FallbackWarning, SaveWarning):
    _public.__module__ = "kiln"


def warn(message: str, category: type[Warning]) -> None:
    warnings.warn(message, category, stacklevel=users_stack_level())
