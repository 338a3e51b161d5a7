"""What the launcher copies to every host and runs there.

It runs before any environment exists, so it keeps to the standard library of Python 3.8 and
imports nothing else of tpuinput. Only `server` runs later, in the Python that has TensorFlow.
"""


class LaunchError(Exception):
    """Something that ends a launch, with a message for the user and an exit status."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status
