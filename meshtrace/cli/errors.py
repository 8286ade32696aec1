"""The error that a command shows without a traceback."""


class CommandError(Exception):
    """Its message names the cause and the remedy."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status
