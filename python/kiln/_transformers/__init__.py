"""All that is particular to transformers' language models. The other modules here import transformers."""

import contextvars
from typing import Any

# The wrapper whose `generate` is running.
generating: contextvars.ContextVar[Any] = contextvars.ContextVar("kiln_generating", default=None)


def is_language_model(cls: type) -> bool:
    return any(
        base.__name__ == "GenerationMixin" and base.__module__.startswith("transformers.") for base in cls.__mro__
    )
