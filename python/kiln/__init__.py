"""A JIT compiler for PyTorch models whose result can still be saved, copied and sent to another process."""

from . import _compatibility  # noqa: F401  It must run before the extension module is imported.
from ._api import compile, original, reset
from ._build import VERSION as __version__
from ._C import PrecisionError, Profile, allow_op
from ._errors import Error, FallbackWarning, FormatError, InputMismatch, NotTraceable, SaveWarning
from ._files.copying import session
from ._files.loading import _rebuild, load  # noqa: F401  Pickles name `kiln._rebuild`.
from ._files.saving import save
from ._profile import precision_error, profile
from ._report import Report, explain
from ._warming import warm_up

__all__ = [
    "Error",
    "FallbackWarning",
    "FormatError",
    "InputMismatch",
    "NotTraceable",
    "PrecisionError",
    "Profile",
    "Report",
    "SaveWarning",
    "__version__",
    "allow_op",
    "compile",
    "explain",
    "load",
    "original",
    "precision_error",
    "profile",
    "reset",
    "save",
    "session",
    "warm_up",
]
