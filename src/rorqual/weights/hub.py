"""A checkpoint on the Hugging Face Hub, kept in that library's cache.

Only the config, the index, the tokenizer, the sampling defaults, the drafter's calibration and the shards that the
model reads are fetched, all from one commit. No code from the repository is fetched or run.

Offline, the library takes the commit that its cache has noted as the main branch. So a newer one is noted only once all
of its shards are here.
"""

import logging
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from rorqual.config import Config
from rorqual.errors import CapacityError, ModelError
from rorqual.weights.calibration import CALIBRATION
from rorqual.weights.checkpoint import CONFIG, GENERATION_CONFIG, INDEX, SINGLE_SHARD, Checkpoint
from rorqual.weights.schema import tensor_specs
from rorqual.weights.tokenizer import TOKENIZER

log = logging.getLogger(__name__)


class HubCheckpoint(Checkpoint):
    """Making one fetches the small files. `open` fetches the shards."""

    def __init__(self, repository: str, tokenizer_path: Path | None = None) -> None:
        noted = _noted_commit(repository)
        newest = None if noted is None else _newest_commit(repository) or noted
        self._is_newer = newest != noted
        if (config_path := _download(repository, CONFIG, newest)) is None:
            raise ModelError(f"{repository} on the Hugging Face Hub has no {CONFIG}, so it is not a checkpoint.")
        Config.from_file(config_path)  # Another kind of model is refused before anything more is fetched.
        snapshot = config_path.parent  # named after its commit
        if not (snapshot / SINGLE_SHARD).exists():
            _download(repository, INDEX, snapshot.name)
        _download(repository, TOKENIZER, snapshot.name)
        super().__init__(snapshot, tokenizer_path)
        self.name = repository
        _download(repository, GENERATION_CONFIG, snapshot.name, optional=True)
        if self.config.has_drafter:
            _download(repository, CALIBRATION, snapshot.name, optional=True)

    def open(self) -> None:
        super().open()
        if self._is_newer:
            self._is_newer = False
            self._note_commit()

    def _note_commit(self) -> None:
        """The library would do it only for whichever commit is the newest by now."""
        branch = self.directory.parents[1] / "refs" / constants.DEFAULT_REVISION
        draft = self.directory.parents[1] / f".{secrets.token_hex(8)}"
        try:
            draft.write_text(self.directory.name)
            draft.replace(branch)
        except OSError as error:
            log.warning("Offline, %s will stay at its earlier commit: %s: %s.", self.name, branch, error.strerror)

    def _fetch(self, shard_bytes: Mapping[str, int]) -> None:
        absent = sorted(shard for shard in shard_bytes if not (self.directory / shard).exists())
        needed, free = sum(shard_bytes[shard] for shard in absent), shutil.disk_usage(self.directory).free
        if needed > free:
            needed -= sum(shard_bytes[shard] for shard in self._already_cached(absent))
        if needed > free:
            raise CapacityError(
                f"Downloading {self.name} needs {needed / 2**30:,.1f} GiB, but {constants.HF_HUB_CACHE} has "
                f"{free / 2**30:,.1f} GiB free. Make room, or set HF_HUB_CACHE to a directory on a larger disk."
            )
        # The largest go first, so a client that can't fetch files of their size fails before it has fetched the rest.
        for shard in sorted(absent, key=lambda shard: -shard_bytes[shard]):
            if _download(self.name, shard, self.directory.name) is None:
                listed = f"which its {INDEX} lists" if self._shard_of is not None else f"and has no {INDEX}"
                raise ModelError(f"{self.name} on the Hugging Face Hub is missing {shard}, {listed}.")

    def _already_cached(self, shards: list[str]) -> list[str]:
        """Those whose bytes the cache has from another commit, so that fetching them only makes a link."""
        commit = self.directory.name
        try:
            previews = [hf_hub_download(self.name, shard, revision=commit, dry_run=True) for shard in shards]
            return [preview.filename for preview in previews if preview.is_cached]
        except Exception as error:
            log.info("The Hub can't be asked which shards of %s have changed: %s", self.name, _first_line(error))
            return []

    def _fetch_single_shard(self) -> None:
        self._fetch({SINGLE_SHARD: sum(spec.nbytes for spec in tensor_specs(self.config).values())})


def _noted_commit(repository: str) -> str | None:
    try:
        cached = try_to_load_from_cache(repository, CONFIG)
    except errors.HFValidationError:  # The download explains it.
        return None
    return Path(cached).parent.name if isinstance(cached, str) else None


def _newest_commit(repository: str) -> str | None:
    """None if the Hub can't be asked. Unlike a download, this notes nothing in the cache."""
    try:
        url = hf_hub_url(repository, CONFIG)
        return get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT, library_name="rorqual").commit_hash
    except Exception as error:
        log.info("The Hub can't be asked for %s, so the cached commit is used: %s", repository, _first_line(error))
        return None


def _download(repository: str, file: str, commit: str | None, *, optional: bool = False) -> Path | None:
    """The file in the cache, or None if the repository has no such file, or if it is optional and out of reach."""
    # What the cache knows of a commit is final, the absence of a file included, so offline use works.
    if commit is not None and (cached := try_to_load_from_cache(repository, file, revision=commit)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(repository, file, revision=commit, library_name="rorqual"))
    except errors.LocalEntryNotFoundError as error:
        if optional:  # Another program may have filled the cache, without noting which files do not exist.
            log.info("The Hub can't be asked whether %s has a %s, so none is used.", repository, file)
            return None
        raise ModelError(_unreachable(repository, file, error)) from None
    except errors.EntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise ModelError(
            f"{repository} is gated. Ask for access on its Hugging Face page, then log in with `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(
            f"{repository} is neither a directory here nor a model on the Hugging Face Hub. "
            "Check the spelling; for a private model, log in with `hf auth login`."
        ) from None
    except Exception as error:  # The transports underneath share no base class, and differ between versions.
        raise ModelError(f"Downloading {file} of {repository} failed: {_failure(error)}") from error


def _failure(error: Exception) -> str:
    if isinstance(error, ValueError) and "too large" in str(error):
        return (
            "a file of its size comes only through Xet. Unset HF_HUB_DISABLE_XET, check that hf_xet is installed, "
            "and use no HF_ENDPOINT that lacks Xet."
        )
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 401:
        return "the Hub refuses the token. Replace or unset HF_TOKEN, or run `hf auth login` or `hf auth logout`."
    return _first_line(error)


def _unreachable(repository: str, file: str, error: Exception) -> str:
    if constants.HF_HUB_OFFLINE:
        cause = "HF_HUB_OFFLINE forbids downloading it. Unset that"
    else:
        cause = f"the Hub did not provide it ({_first_line(error.__cause__ or error)}). Check the connection"
    return (
        f"{repository} is not a directory here, its {file} is not in the Hugging Face cache, and {cause}, "
        "or give a checkpoint directory."
    )


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
