"""Finds a repository's files in the Hugging Face cache, and downloads them if any are missing."""

import contextlib
import io
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from batchscope.utils.errors import SetupError

METADATA_TIMEOUT_SECONDS = 5


def _accept_any_names(file_names: list[str]) -> None:
    pass


class FileRequirements(NamedTuple):
    """The files that a caller needs from a repository or a local directory."""

    download_patterns: Sequence[str]  # glob patterns of the files to download
    required_names: Sequence[str]  # files that the cache must hold if the repository has them
    is_complete: Callable[[Path], bool]  # whether a directory has every necessary file
    # Receives the names of all files in the repository, and raises SetupError to reject it.
    validate_names: Callable[[list[str]], None] = _accept_any_names


class NotCachedError(Exception):
    """The files must be downloaded, but the caller passed `download=False`."""


def fetch_snapshot(
    repo_id: str, requirements: FileRequirements, revision: str | None, download: bool
) -> Path:
    """Returns the cache directory that holds the files of `repo_id` at `revision`.

    If the cached snapshot is incomplete or outdated, downloads it, or raises NotCachedError if
    `download` is false. Raises SetupError if the download fails."""
    directory = _find_cached_snapshot(repo_id, requirements, revision)
    if directory and directory.name == revision:  # a commit is immutable
        return directory
    commit_hash, file_names = _fetch_repo_metadata(repo_id, revision)
    requirements.validate_names(file_names)
    if directory and commit_hash in (None, directory.name):
        return directory
    if not commit_hash and not revision:
        # Another program may have advanced the cache's `main` without fetching all of its files.
        for cached_commit in _list_cached_commits(repo_id):
            if directory := _find_cached_snapshot(repo_id, requirements, cached_commit):
                logging.warning(
                    "The hub does not answer. Using the cached %s at %s.", repo_id, cached_commit
                )
                return directory
    if not download:
        raise NotCachedError
    return _download_snapshot(
        repo_id, requirements, revision, is_hub_reachable=commit_hash is not None
    )


def _fetch_repo_metadata(repo_id: str, revision: str | None) -> tuple[str | None, list[str]]:
    """The commit hash that `revision` resolves to and its file names, or (None, []) on failure."""
    from huggingface_hub import model_info

    try:
        repo_info = model_info(repo_id, revision=revision, timeout=METADATA_TIMEOUT_SECONDS)
        return repo_info.sha, [file.rfilename for file in repo_info.siblings or []]
    except Exception:  # a cached model is served despite any error, and a download reports it
        return None, []


def _find_cached_snapshot(
    repo_id: str, requirements: FileRequirements, revision: str | None
) -> Path | None:
    """The cache directory of `revision`, or None unless it satisfies `requirements`."""
    from huggingface_hub import errors, snapshot_download

    with contextlib.suppress(OSError, errors.HFValidationError):
        snapshot_path = snapshot_download(
            repo_id,
            revision=revision,
            allow_patterns=list(requirements.required_names),
            local_files_only=True,
        )
        directory = Path(snapshot_path)
        if requirements.is_complete(directory):
            return directory
    return None


def _list_cached_commits(repo_id: str) -> list[str]:
    """The commit hashes of the cached snapshots, most recently modified first."""
    from huggingface_hub import constants

    repo_directory = Path(constants.HF_HUB_CACHE, f"models--{repo_id.replace('/', '--')}")
    snapshots = sorted(repo_directory.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime)
    return [snapshot.name for snapshot in snapshots]


def _download_snapshot(
    repo_id: str, requirements: FileRequirements, revision: str | None, is_hub_reachable: bool
) -> Path:
    from huggingface_hub import errors, snapshot_download

    remedy = "Check the name, the network and the disk, or give a directory"
    # One small file needs no progress bars.
    progress_stream = io.StringIO() if len(requirements.download_patterns) == 1 else sys.stderr
    try:
        with contextlib.redirect_stderr(progress_stream):
            snapshot_path = snapshot_download(
                repo_id, revision=revision, allow_patterns=list(requirements.download_patterns)
            )
        directory = Path(snapshot_path)
        # Offline, snapshot_download returns the cached snapshot even if it is incomplete. Online,
        # a missing file is absent from the repository too, and loading the model reports it.
        if is_hub_reachable or requirements.is_complete(directory):
            return directory
        cause = f"part of it is not cached, and the download failed. {remedy}"
    except errors.GatedRepoError:
        cause = "it is gated. Accept its licence on huggingface.co and run `hf auth login`"
    except errors.RevisionNotFoundError:
        cause = f"it has no branch, tag or commit {revision!r}. Check --revision"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = (
            "there is no such directory or public repository. Check the name, or `hf auth login`"
        )
    except Exception as error:  # the hub's HTTP client has its own exception types
        cause = f"it is not cached, and the download failed ({type(error).__name__}). {remedy}"
    snapshot_name = f"{repo_id} at {revision}" if revision else repo_id
    raise SetupError(f"Cannot get {snapshot_name}: {cause}.")
