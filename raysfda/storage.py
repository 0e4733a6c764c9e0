"""One interface to files and directories on a local disk, S3 and GCS."""

import json
import logging
import os
import posixpath
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import IO, Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import pyarrow as pa
from pyarrow import fs

from raysfda.errors import InputError

PARTIAL_SUFFIX = ".partial"
OUTAGE_TIMEOUT_SECONDS = 300
_ANONYMOUS_USER = "anonymous@"
_LOCAL_FILESYSTEM = fs.LocalFileSystem()
_RAY_WORKING_DIRECTORY = "/runtime_resources/working_dir_files/"
_buckets_with_retries: set[str] = set()

logger = logging.getLogger(__name__)


class StorageError(OSError):
    """A request to an object store failed, for a reason other than a missing object."""


class _BucketError(InputError, OSError):
    """A bucket cannot be opened: a wrong URI at first, and an outage once access has been verified."""


@cache
def _open_bucket(bucket_uri: str, query: str) -> fs.FileSystem:
    # Arrow's default for GCS retries for 15 minutes, even when the endpoint is wrong.
    defaults = {"retry_limit_seconds": "10"} if bucket_uri.startswith("gs:") else {}
    try:
        return fs.FileSystem.from_uri(f"{bucket_uri}?{urlencode(defaults | dict(parse_qsl(query)))}")[0]
    except (OSError, pa.ArrowException) as error:
        raise _BucketError(f"Cannot open {bucket_uri}: {error}") from error


@dataclass(frozen=True)
class StoragePath:
    """A local path, or the parts of an `s3://` or `gs://` URI. It holds no credentials."""

    path: str
    scheme: str = ""
    query: str = ""
    user: str = ""

    @classmethod
    def parse(cls, text: "str | os.PathLike[str]") -> "StoragePath":
        text = os.fspath(text)
        match = re.fullmatch(r"([a-z][a-z0-9]+)://([^?]*)\??(.*)", text)
        if not match:
            return cls(Path(os.path.abspath(os.path.expanduser(text))).as_posix())
        scheme, path, query = match.groups()
        if scheme == "file":
            return cls.parse(unquote(urlsplit(text).path))
        if scheme not in ("s3", "gs"):
            raise InputError(f"{scheme}:// is not supported. Use a local path, s3:// or gs://.")
        user = _ANONYMOUS_USER if scheme == "gs" and path.startswith(_ANONYMOUS_USER) else ""
        path = path.removeprefix(user)
        if "@" in path.partition("/")[0]:
            raise InputError("Storage URIs are logged and must not hold credentials. Set them in the environment.")
        return cls(path.rstrip("/"), scheme, query, user)

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        return f"{self.scheme}://{self.user}{self.path}" + (self.query and f"?{self.query}")

    def __truediv__(self, name: str) -> "StoragePath":
        return replace(self, path=posixpath.normpath(posixpath.join(self.path, name)))

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "StoragePath":
        return replace(self, path=posixpath.dirname(self.path) or self.path)

    @property
    def filesystem(self) -> fs.FileSystem:
        return _LOCAL_FILESYSTEM if self.is_local else _open_bucket(self._bucket_uri, self.query)

    @property
    def _bucket_uri(self) -> str:
        return f"{self.scheme}://{self.user}{self.path.partition('/')[0]}"

    def enable_retries(self) -> None:
        """Treat later failures of this bucket in this process as outages, and retry them.

        Arrow raises a plain OSError for both an outage and denied access. Call this once access
        has been verified, so that wrong credentials are still reported immediately.
        """
        _buckets_with_retries.add(self._bucket_uri)

    def disable_retries(self) -> None:
        _buckets_with_retries.discard(self._bucket_uri)

    def _send_request[T](self, request: Callable[[], T]) -> T:
        if self.is_local:
            return request()
        deadline = time.monotonic() + OUTAGE_TIMEOUT_SECONDS
        retry_count = 0
        while True:
            try:
                return request()
            except FileNotFoundError:
                raise
            except OSError as error:
                if self._bucket_uri not in _buckets_with_retries or time.monotonic() >= deadline:
                    if isinstance(error, _BucketError):
                        raise
                    raise StorageError(f"The request for {self} failed: {error}") from error
                if retry_count == 0:
                    logger.warning(f"The request for {self} failed. Retrying for {OUTAGE_TIMEOUT_SECONDS} s: {error}")
            time.sleep(min(2**retry_count, 15))
            retry_count += 1

    def _get_type(self) -> fs.FileType:
        return self._send_request(lambda: self.filesystem.get_file_info(self.path)).type

    def is_file(self) -> bool:
        return os.path.isfile(self.path) if self.is_local else self._get_type() == fs.FileType.File

    def is_directory(self) -> bool:
        return self._get_type() == fs.FileType.Directory

    def list_names(self) -> list[str]:
        """Return the sorted names in this directory, or an empty list if it does not exist."""
        if self.is_local:  # Arrow would stat each entry.
            return sorted(os.listdir(self.path)) if os.path.isdir(self.path) else []
        # On GCS, a non-recursive listing omits subdirectories that have no marker object.
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=self.scheme == "gs")
        entries = self._send_request(lambda: self.filesystem.get_file_info(selector))
        return sorted({entry.path[len(self.path) + 1 :].partition("/")[0] for entry in entries} - {""})

    def open(self) -> pa.NativeFile:
        return self._send_request(lambda: self.filesystem.open_input_file(self.path))

    def read(self) -> bytes:
        def read_file() -> bytes:
            with open(self.path, "rb") if self.is_local else self.filesystem.open_input_file(self.path) as file:
                return file.read()

        return self._send_request(read_file)

    def read_text(self) -> str:
        """Read a text file that a user wrote, raising InputError if that fails."""
        try:
            return self.read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{self} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from error
        except OSError as error:
            raise InputError(f"Cannot read {self}: {error.strerror or error}") from error

    def read_json(self) -> Any:
        return json.loads(self.read())

    @contextmanager
    def open_atomic(self) -> Iterator[IO[bytes]]:
        """Open a stream whose content replaces this file only if the block completes."""
        if not self.is_local:
            with tempfile.SpooledTemporaryFile(64 << 20) as buffer:
                yield buffer
                self._send_request(lambda: self._upload_buffer(buffer))
            return
        partial_path = Path(f"{self.path}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
        partial_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial_path.open("wb") as file:
                yield file
            partial_path.replace(self.path)
        finally:
            partial_path.unlink(missing_ok=True)

    def _upload_buffer(self, buffer: IO[bytes]) -> None:
        buffer.seek(0)
        stream = self.filesystem.open_output_stream(self.path, compression=None)
        shutil.copyfileobj(buffer, stream, 8 << 20)
        stream.close()

    def write(self, data: bytes | memoryview) -> None:
        with self.open_atomic() as file:
            file.write(data)

    def write_json(self, value: Any) -> None:
        self.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")

    def delete(self) -> None:
        """Delete this file if it exists."""
        with suppress(FileNotFoundError):
            self._send_request(lambda: self.filesystem.delete_file(self.path))

    def delete_directory(self) -> None:
        """Delete this directory tree if it exists."""
        if self.is_directory():  # On GCS, deleting a missing directory raises a plain OSError.
            with suppress(FileNotFoundError):  # GCS raises this for the missing marker, after deleting the content.
                self._send_request(lambda: self.filesystem.delete_dir(self.path))


def get_cache_directory() -> Path:
    """Return the directory of this machine's decoded images, creating it if necessary."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raysfda"
    directory = Path(os.environ.get("RAYSFDA_CACHE") or default).expanduser().absolute()
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    return directory


def get_fallback_output_directory() -> Path:
    """Return the directory for local outputs when neither the working directory nor OUT can hold them."""
    return Path.home() / "raysfda"


def is_in_ray_working_directory(path: str) -> bool:
    """Return whether `path` is in the cache that Ray unpacks `--working-dir` into, and later evicts."""
    return _RAY_WORKING_DIRECTORY in path


def resolve_output_path(text: "str | os.PathLike[str]") -> StoragePath:
    """Parse an output path. In Ray's working directory, a relative path starts from the fallback directory."""
    path = StoragePath.parse(text)
    if not (path.is_local and is_in_ray_working_directory(path.path)):
        return path
    if os.path.isabs(text):
        raise InputError(f"{path} is in Ray's temporary working directory. Choose a path outside it.")
    return StoragePath.parse(get_fallback_output_directory() / text)


def probe_shared_directory(marker_path: StoragePath, expected_content: bytes) -> str | None:
    """Read a file that another machine wrote, and write beside it. Return the error if either fails."""
    probe_path = marker_path.parent / f".probe-{uuid.uuid4().hex}"
    try:
        if marker_path.read() != expected_content:
            return f"{marker_path} has different content on this node"
        probe_path.write(b"")
        probe_path.delete()
    except (OSError, InputError) as error:
        return str(error)
    return None
