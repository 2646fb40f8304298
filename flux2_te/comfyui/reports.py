"""Tells ComfyUI's page who did a prompt's work, and how long that took."""

import sys


def _send(text: str, fell_back: bool) -> None:
    server_class = getattr(sys.modules.get("server"), "PromptServer", None)
    server = getattr(server_class, "instance", None)
    if server is not None:  # a script may use ComfyUI without its server
        message = {"text": text, "fell_back": fell_back}
        server.send_sync("flux2-te.report", message, server.client_id)


def report_ours(work: str, seconds: float) -> None:
    """`work` says what was done, as in "encoded a prompt"."""
    _send(f"flux2-te {work} in {seconds:.2f} s", fell_back=False)


def report_fallback(work: str, seconds: float, reason: str) -> None:
    _send(f"ComfyUI's own encoder {work} in {seconds:.2f} s, since {reason}", fell_back=True)
