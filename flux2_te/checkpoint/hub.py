"""A model in a hub repository, and in the hub's cache.

A file that is not cached may still exist, so only the hub's own answer counts as its absence.
"""

import hashlib
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from flux2_te.errors import Flux2TEError, log

ADAPTER_CONFIG = "adapter_config.json"
# The owners of the published encoders. Their repositories hold one encoder and no adapter.
_MAKERS = ("black-forest-labs", "tongyi-mai", "krea", "qwen", "mistralai")
_OTHER_WAYS = "pass --model with a file or folder of weights, or --model tiny to try it offline"
_FIRST_ANSWER_SECONDS = 8
_ADVICE = {
    401: "It does not accept your token: run `hf auth login` again or correct HF_TOKEN",
    403: "Your token may not read this repository: give it that right in the hub's settings",
    404: "Check the name, and whether the mirror in HF_ENDPOINT has it",
    429: "It limits your requests: wait some minutes, and log in for a higher limit",
}


def is_hub_id(name: str) -> bool:
    shaped = re.fullmatch(r"\w([\w.-]{0,94}\w)?/\w([\w.-]{0,94}\w)?", name, re.ASCII)
    return bool(shaped) and not ("--" in name or ".." in name or name.endswith(".git"))


def repository_of(folder: Path) -> str | None:
    """The hub id of a folder that is a snapshot in the hub's cache."""
    cached = folder.parent.parent.name
    if folder.parent.name == "snapshots" and cached.startswith("models--"):
        return cached.removeprefix("models--").replace("--", "/")
    return None


def cached_copy(name: str, size: int, sha256: str) -> Path | None:
    """Returns a file with these very bytes from any model in the hub's cache."""
    from huggingface_hub.constants import HF_HUB_CACHE

    for folder in ("", "*/"):
        for path in sorted(Path(HF_HUB_CACHE).glob(f"models--*/snapshots/*/{folder}{name}")):
            with suppress(OSError):
                if (
                    path.stat().st_size == size
                    and hashlib.sha256(path.read_bytes()).hexdigest() == sha256
                ):
                    return path
    return None


class Hub:
    """The files of one repository, all from one commit. Each is asked for at most once."""

    def __init__(self, repository: str, other_ways: str = _OTHER_WAYS) -> None:
        self.name = repository
        self._other_ways = other_ways
        self._published = repository.partition("/")[0].lower() in _MAKERS
        self._snapshot: Path | None = None  # the commit's folder, once a file has been found
        self._online = False  # the hub has answered
        self._bare_404 = ""

    def find(self, *names: str) -> Path | None:
        """The first of these files that the repository has, downloaded if need be."""
        self._snapshot = self._snapshot or self._cached_snapshot(names)
        if self._published and (found := next(filter(None, map(self._cached, names)), None)):
            return found
        found = None
        absent = []
        for name in names:
            if not self._cached(name) and self._known_absent(name):
                continue
            found = self._cached(name) or self._download(name)
            if found:
                break
            absent.append(name)
        if self._bare_404 and self._snapshot is None:
            raise Flux2TEError(f"{self._bare_404}, or {self._other_ways}")
        for name in absent:
            self._note_absent(name)
        return found

    def find_unusual(self, name: str) -> Path | None:
        """Finds a file that published encoders do not need. For them only the cache is searched."""
        return self._cached(name) if self._published else self.find(name)

    def _cached(self, name: str) -> Path | None:
        if self._snapshot and (self._snapshot / name).is_file():
            return self._snapshot / name
        return None

    def _cached_snapshot(self, names: tuple[str, ...]) -> Path | None:
        """Returns `main`'s snapshot if it has one of these files, and else the latest that has.

        Another program's download of any file moves `main` past the commit that is cached.
        """
        from huggingface_hub.constants import HF_HUB_CACHE

        root = Path(HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")
        if not (root / "refs/main").is_file():
            return None
        main = root / "snapshots" / (root / "refs/main").read_text().strip()
        for name in names:
            if (main / name).is_file():
                return main
            cached = [path for path in root.glob(f"snapshots/*/{name}") if path.is_file()]
            if cached:
                latest = max(cached, key=lambda path: path.lstat().st_mtime_ns)
                snapshot = latest.parents[name.count("/")]
                advice = "`hf download` fetches main's"
                log.info("%s is cached at commit %.7s; %s", self.name, snapshot.name, advice)
                return snapshot
        return None

    def _absence_note(self, snapshot: Path, name: str) -> Path:
        """Our own note of a missing file. The hub's client keeps none for a mirror's answer."""
        from huggingface_hub.constants import HF_ASSETS_CACHE

        return Path(HF_ASSETS_CACHE, "flux2-te/absent", self.name, snapshot.name, name)

    def _note_absent(self, name: str) -> None:
        if self._snapshot and not self._known_absent(name):
            with suppress(OSError):  # the hub is then asked again
                note = self._absence_note(self._snapshot, name)
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()

    def _known_absent(self, name: str) -> bool:
        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

        if self._snapshot is None:
            return False
        cached = try_to_load_from_cache(self.name, name, revision=self._snapshot.name)
        return cached is _CACHED_NO_EXIST or self._absence_note(self._snapshot, name).exists()

    def _download(self, name: str) -> Path | None:
        """Downloads a file, or returns None if the hub says that there is no such file."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

        if self._snapshot and name.endswith(".safetensors"):
            # The adapter is asked for first, so that cached weights never lack theirs.
            self.find(str(PurePosixPath(name).with_name(ADAPTER_CONFIG)))
        repository = self.name
        commit = self._snapshot.name if self._snapshot else None
        try:
            if not self._online:  # a download would retry for long, and then hide the status
                with suppress(errors.EntryNotFoundError):
                    url = hf_hub_url(repository, name, revision=commit)
                    get_hf_file_metadata(url, timeout=_FIRST_ANSWER_SECONDS)
            path = Path(hf_hub_download(repository, name, revision=commit))
            self._online = True
            self._snapshot = path.parents[name.count("/")]
            return path
        except errors.GatedRepoError:
            problem = (
                f"{repository} is gated. Accept its licence at https://huggingface.co/{repository} "
                "and log in (`hf auth login`, or set HF_TOKEN)"
            )
        except errors.RepositoryNotFoundError:
            problem = (
                f"{repository} is neither a folder here nor a hub repository that you can see. "
                "Check the name, log in if it is private (`hf auth login`, or set HF_TOKEN)"
            )
        except Exception as error:  # a download that breaks off raises the HTTP client's own errors
            is_local = isinstance(error, FileNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not is_local:
                return None
            replies = (getattr(each, "response", None) for each in (error, error.__cause__))
            status = next((reply.status_code for reply in replies if reply is not None), None)
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            problem = (
                f"{name} of {repository} is not cached and could not be downloaded "
                f"({f'the hub answered {status}' if status else cause}). "
                + _ADVICE.get(status or 0, "Check the connection, the free disk and HF_HUB_OFFLINE")
            )
            if status == 404:  # a mirror's, which does not say whether the file or all is missing
                self._bare_404 = problem
                return None
        if self._snapshot and self._other_ways == _OTHER_WAYS:
            raise Flux2TEError(
                f"{problem}. If you know that the cached files are the whole model, "
                f"pass --model {self._snapshot}"
            )
        raise Flux2TEError(f"{problem}, or {self._other_ways}")
