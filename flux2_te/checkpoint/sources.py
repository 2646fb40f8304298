"""Where a model's files are: in a folder, or in a hub repository and its cache."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from flux2_te.config.options import user_path
from flux2_te.errors import Flux2TEError, log

PRESETS = {
    "klein-4b": "black-forest-labs/FLUX.2-klein-4B",
    "klein-9b": "black-forest-labs/FLUX.2-klein-9B",
    "dev": "black-forest-labs/FLUX.2-dev",
}
OTHER_PRESETS = {  # each is its recipe's name too. A folder of that name goes first.
    "z-image": "Tongyi-MAI/Z-Image-Turbo",
    "flux3": "black-forest-labs/flux-3-image-klein",
    "krea-2": "krea/Krea-2-Raw",
    "qwen-image-2.1": "Qwen/Qwen-Image-2.1",
}
_OTHER_WAYS = "pass --model with a file or folder of weights, or --model tiny to try it offline"
_FIRST_ANSWER_SECONDS = 8
_ADVICE = {
    401: "It does not accept your token: run `hf auth login` again or correct HF_TOKEN",
    403: "Your token may not read this repository: give it that right in the hub's settings",
    404: "Check the name, and whether the mirror in HF_ENDPOINT has it",
    429: "It limits your requests: wait some minutes, and log in for a higher limit",
}


class Source(Protocol):
    name: str

    def find(self, *names: str) -> Path | None:
        """The first of these files that the model has, as a local path."""

    def find_rare(self, name: str, download: bool = False) -> Path | None:
        """One that most models lack."""
        return self.find(name)


class Folder(Source):
    def __init__(self, root: Path) -> None:
        self.name = str(root)
        self._root = root

    def find(self, *names: str) -> Path | None:
        return next((self._root / name for name in names if (self._root / name).is_file()), None)


class Hub(Source):
    """Asks the network only for files that are not cached, and keeps to one commit."""

    def __init__(self, repository: str, other_ways: str = _OTHER_WAYS) -> None:
        self.name, self._other_ways = repository, other_ways
        self._commit: str | None = None
        self._online = False  # it has had to download something
        self._bare_404 = ""

    def find_rare(self, name: str, download: bool = False) -> Path | None:
        """It is asked for along with other downloads, so that a cached model needs no network."""
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.name, name, revision=self._commit)
        if found is None and self._online:
            return self.find(name)
        if found is None and download:
            with suppress(Flux2TEError):
                return self.find(name)
        return Path(found) if isinstance(found, str) else None

    def find(self, *names: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        for fetch in (try_to_load_from_cache, self._from_earlier_commit, self._download):
            for name in names:
                found = fetch(self.name, name, revision=self._commit)
                if isinstance(found, str):
                    self._commit = Path(found).parents[name.count("/")].name
                    return Path(found)
        if self._bare_404 and self._commit is None:
            raise Flux2TEError(f"{self._bare_404}, or {self._other_ways}")
        return None

    def _from_earlier_commit(self, repository: str, name: str, revision: str | None) -> str | None:
        """Another program's download of any file moves `main` past the commit that is cached."""
        from huggingface_hub.constants import HF_HUB_CACHE

        root = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
        if revision or not (root / "refs/main").is_file():
            return None
        cached = (path for path in root.glob(f"snapshots/*/{name}") if path.is_file())
        if (path := max(cached, key=lambda path: path.lstat().st_mtime_ns, default=None)) is None:
            return None
        commit = path.parents[name.count("/")].name
        log.info("%s is cached at commit %.7s; `hf download` fetches main's", repository, commit)
        return str(path)

    def _download(self, repository: str, name: str, revision: str | None) -> str | None:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

        try:
            if not self._online:  # a download would retry for long, and then hide the status
                with suppress(errors.EntryNotFoundError):
                    url = hf_hub_url(repository, name, revision=revision)
                    get_hf_file_metadata(url, timeout=_FIRST_ANSWER_SECONDS)
            path = hf_hub_download(repository, name, revision=revision)
            self._online = True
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
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(
                error, FileNotFoundError
            ):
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
        raise Flux2TEError(f"{problem}, or {self._other_ways}")


def is_hub_id(name: str) -> bool:
    shaped = re.fullmatch(r"\w([\w.-]{0,94}\w)?/\w([\w.-]{0,94}\w)?", name, re.ASCII)
    return bool(shaped) and not ("--" in name or ".." in name or name.endswith(".git"))


def open_source(model: str) -> Source:
    if model in PRESETS:
        return Hub(PRESETS[model])
    path = user_path(model)
    if model and path.is_dir():
        return Folder(path.resolve())
    if model in OTHER_PRESETS or is_hub_id(model):
        return Hub(OTHER_PRESETS.get(model, model))
    raise Flux2TEError(
        f"--model {model!r} is not a file, a folder, a hub id (owner/name), "
        f"or one of {', '.join(PRESETS | OTHER_PRESETS)} and tiny"
    )
