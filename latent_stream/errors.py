"""The failures that the package explains itself."""


class InputError(ValueError):
    """The config or the data is at fault. The message names the cause and the remedy."""


class AccuracyError(RuntimeError):
    """A solver could not reach the promised accuracy."""


class BusyError(RuntimeError):
    """Another run holds the output."""


class InputChangedError(RuntimeError):
    """The input was rewritten while it was being read, so a later attempt may succeed."""


def missing_extra(purpose: str, extra: str) -> InputError:
    """The error for an optional dependency that is not installed."""
    return InputError(
        f"{purpose} needs the '{extra}' extra. "
        f'In the latent-stream source folder, run: pip install ".[{extra}]"'
    )
