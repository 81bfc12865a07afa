"""kiln's errors and warnings. An error of the model's own keeps the type that eager PyTorch gives it."""

import warnings

from ._guards.location import users_stack_level


class Error(RuntimeError):
    """The base of kiln's errors."""

    __module__ = "kiln"


class FormatError(Error):
    """A file is damaged, is not kiln's, or was written by a newer kiln."""

    __module__ = "kiln"


class InputMismatch(Error):
    """No stored trace fits a call, and there is no original to trace."""

    __module__ = "kiln"


class NotTraceable(Error):
    """A call would fall back to the original, and `strict=True` forbids that."""

    __module__ = "kiln"


class FallbackWarning(UserWarning):
    """A call ran the original instead of compiled code. It is given once for each cause."""

    __module__ = "kiln"


class SaveWarning(UserWarning):
    """What was saved or loaded lacks something that the wrapper had."""

    __module__ = "kiln"


def warn(message: str, category: type[Warning]) -> None:
    warnings.warn(message, category, stacklevel=users_stack_level())
