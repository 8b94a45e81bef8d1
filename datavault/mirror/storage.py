"""Files at an archive's URL: a folder, or anything else that fsspec opens. All calls block."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import PeerloomError, UnreachableError, UsageError

_PART = ".part"


def normal_url(url: str) -> str:
    """A folder becomes an absolute path, so that it means the same from anywhere."""
    if not url.strip():
        raise UsageError("the archive's URL is empty")
    return url.rstrip("/") if "://" in url else str(Path(url).expanduser().resolve())


def shown_url(url: str) -> str:
    """The URL for a message: without the user name and password that it may hold."""
    scheme, separator, rest = url.partition("://")
    return scheme + separator + rest.rpartition("@")[2]


def local_folder(url: str) -> Path | None:
    """The folder that a normal URL names, if it is on this machine."""
    scheme, separator, rest = url.partition("://")
    return Path(url) if not separator else Path(rest) if scheme in ("file", "local") else None


class ArchiveStorage:
    def __init__(self, url: str, disk: Disk) -> None:
        self._url = url
        self._disk = disk

    def exists(self) -> bool:
        """Whether the folder is there. An object store has no folders, so there it is the bucket that counts."""
        with self._opened() as (filesystem, root):
            return bool(filesystem.exists(root.partition("/")[0] if _is_object_store(filesystem) else root))

    def names(self) -> set[str]:
        with self._opened() as (filesystem, root), suppress(FileNotFoundError):
            return {path.rpartition("/")[2] for path in filesystem.ls(root, detail=False)}
        return set()

    def make_folder(self) -> None:
        """Never makes a bucket, since that would turn a mistyped name into an archive that nobody looks after."""
        with self._opened() as (filesystem, root):
            if "memory" in filesystem.protocol:
                raise UsageError("an archive in memory does not outlast this process")
            if not _is_object_store(filesystem):
                filesystem.makedirs(root, exist_ok=True)
            elif not self.exists():
                raise UsageError(
                    f"the bucket of {shown_url(self._url)} does not exist, or these credentials may not list it; "
                    "check its name, or create it first"
                )

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes | None:
        with self._opened() as (filesystem, root), suppress(FileNotFoundError):
            return bytes(filesystem.cat_file(f"{root}/{name}", start=start, end=end))
        return None

    def write(self, name: str, content: bytes) -> None:
        """Replace a file whole, once the new one has been read back."""
        with self._opened() as (filesystem, root):
            path, local = f"{root}/{name}", getattr(filesystem, "local_file", False)
            filesystem.pipe_file(path + _PART, content)
            if local:
                self._disk.sync(Path(path + _PART))
            if filesystem.cat_file(path + _PART) != content:
                filesystem.rm_file(path + _PART)
            elif filesystem.async_impl:
                # An object store. Its `mv` ends in a bulk delete, which some S3 servers refuse.
                filesystem.cp_file(path + _PART, path)
                filesystem.rm_file(path + _PART)
            else:
                filesystem.mv(path + _PART, path)
            if local:
                self._disk.sync(Path(root))
        if self.read(name) != content:
            raise UnreachableError(f"the archive {shown_url(self._url)} did not return what was written to it")

    def remove_old_copies(self, name: str) -> None:
        """Delete what an interrupted write left of a file, and the earlier versions that an S3 bucket keeps of it."""
        with self._opened() as (filesystem, root):
            path = f"{root}/{name}"
            if filesystem.exists(path + _PART):
                filesystem.rm_file(path + _PART)
            if "s3" not in filesystem.protocol:
                return
            try:
                _delete_old_versions(filesystem, path)
            except OSError as error:
                # A bucket that never had versioning gives its objects no version, and may refuse to list versions.
                if filesystem.exists(path) and not filesystem.info(path).get("VersionId"):
                    return
                raise UnreachableError(
                    f"the bucket of {shown_url(self._url)} keeps old versions of objects, so an erasure must delete "
                    f"those too, and that failed: {error}. Allow s3:ListBucketVersions and s3:DeleteObjectVersion, "
                    "and use no object lock"
                ) from error

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, str]]:
        import fsspec  # Slow to import, and most runs have no archive.

        shown = shown_url(self._url)
        try:
            try:
                filesystem, root = fsspec.core.url_to_fs(self._url, use_listings_cache=False)
            except (ValueError, ImportError) as error:
                raise UsageError(f"cannot use the archive {shown}: {error}") from error
            yield filesystem, root.rstrip("/")
        except PeerloomError:
            raise
        except Exception as error:  # Each fsspec backend raises its own.
            raise UnreachableError(f"cannot reach the archive {shown}: {type(error).__name__}: {error}") from error


def _is_object_store(filesystem: Any) -> bool:
    return bool(filesystem.async_impl and not filesystem.root_marker)


def _delete_old_versions(s3: Any, path: str) -> None:
    """Of the objects whose names start with `path`. A delete marker holds no data, and stays."""
    bucket, key, _ = s3.split_path(path)
    while True:
        page = s3.call_s3("list_object_versions", Bucket=bucket, Prefix=key)
        old = [version for version in page.get("Versions", ()) if not version["IsLatest"]]
        for version in old:
            s3.call_s3("delete_object", Bucket=bucket, Key=version["Key"], VersionId=version["VersionId"])
        if not page["IsTruncated"]:
            return
        if not old:
            raise OSError(f"{path} has too many delete markers to list")
