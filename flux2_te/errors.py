"""What the package raises and warns with."""


class Flux2TEError(Exception):
    """Bad input, or a request that this machine cannot meet. The message names the cause."""


class Flux2TEWarning(UserWarning):
    """The result is as asked, but may not be what was meant: a cut prompt, unusual taps."""
