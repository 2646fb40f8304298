"""What the package raises and warns with."""


class Flux2TEError(Exception):
    """Bad input, or a request that this machine cannot meet. The message names the cause."""


class Flux2TEWarning(UserWarning):
    """The result is as asked, but may not be what was meant: a cut prompt, unusual taps."""


def printable(message: str) -> str:
    """Control characters from a path or a tensor's name are shown, not obeyed."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message)
