"""Fetching one small file from the Hugging Face hub, or saying quickly why it cannot be had."""

from collections.abc import Sequence
from pathlib import Path

from ropewalk.errors import RopeError
from ropewalk.extras import require

TIMEOUT = 10
"""Seconds to wait for the hub's first answer."""

_STATUSES = {
    401: "the hub has no such model, or it is private",
    403: "the hub forbids access (403): check the rights of your token, and any proxy",
    429: "the hub limits your requests (429): wait, or run `hf auth login`",
}


def download(repo: str, names: Sequence[str], revision: str | None, subfolder: str | None) -> Path:
    """The first of `names` that the repository has. If the hub fails, a copy in its cache serves."""
    require("hf", "huggingface_hub")
    import huggingface_hub as hub

    files = [f"{subfolder}/{name}" if subfolder else name for name in names]
    for index, file in enumerate(files):
        try:
            # The download retries for half a minute. This request does not.
            hub.get_hf_file_metadata(hub.hf_hub_url(repo, file, revision=revision), timeout=TIMEOUT)
            return Path(hub.hf_hub_download(repo, file, revision=revision))
        except hub.errors.RemoteEntryNotFoundError:
            continue
        except hub.errors.HFValidationError as error:
            raise RopeError(f"{repo} is not a local path, nor a valid hub id") from error
        except Exception as error:  # its HTTP client's own errors come through too
            for name in files[index:]:
                if isinstance(cached := hub.try_to_load_from_cache(repo, name, revision=revision), str):
                    return Path(cached)
            raise RopeError(f"{repo} is not a local path, and {_cause(error, revision)}") from error
    raise RopeError(f"{repo} is not a local path, and that model has no {files[0]}")


def _cause(error: Exception, revision: str | None) -> str:
    from huggingface_hub import errors

    causes = {
        errors.GatedRepoError: "that model is gated: accept its terms and run `hf auth login`",
        errors.RepositoryNotFoundError: _STATUSES[401],
        errors.RevisionNotFoundError: f"that model has no revision {revision!r}",
        errors.OfflineModeIsEnabled: "HF_HUB_OFFLINE is set and the config is not in the cache",
    }
    if cause := next((text for kind, text in causes.items() if isinstance(error, kind)), None):
        return cause
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        return _STATUSES.get(status, f"the hub answers with status {status}")
    return f"the hub cannot be reached ({' '.join(str(error).split())[:200]}) and the config is not in its cache"
