"""The image store and the cache that holds it."""

import hashlib
import os
import shutil
import stat
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from data_files import create_pixels, encode_image, write_files

from raysfda.commands.cache import list_cache, prune_cache
from raysfda.data import cache, demo, store
from raysfda.data.domains import read_domain
from raysfda.data.pixels import Preprocessing
from raysfda.errors import InputError

PREPROCESSING = Preprocessing(16, 18)
FILES = [encode_image(create_pixels(seed)) for seed in range(120)]
KEYS = [digit * 16 for digit in "0123"]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """An existing, world-readable cache directory, with a permissive umask."""
    previous_umask = os.umask(0)
    (tmp_path / "cache").mkdir()
    monkeypatch.setenv("RAYSFDA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "_BATCH_BYTES", 20_000)
    yield tmp_path / "cache"
    os.umask(previous_umask)


@pytest.fixture
def images(tmp_path):
    paths = [f"{['bike', 'cat'][index % 2]}/{index}.png" for index in range(len(FILES))]
    return write_files(tmp_path / "images", paths, FILES)


def ingest_domain(domain):
    return store.ingest_images(store.hash_contents(read_domain(domain)), PREPROCESSING)


def read_pixels(ingested):
    return store.ImageStore(ingested.key).take(range(len(FILES)))


def create_unused_store(key, last_used):
    with cache.release_entries_on_exit(), store.create_store_atomically(key, 1000) as path:
        path.write_bytes(b"x" * 1000)
    os.utime(f"{store.get_store_path(key)}.stamp", (last_used, last_used))


def list_keys():
    return [entry["name"].removesuffix(".arrow") for entry in list_cache()["entries"]]


def test_store_has_only_pixels_in_hash_order(images, monkeypatch):
    ingested = ingest_domain(images)
    paths = read_domain(images).paths
    files = [(images / paths[index]).read_bytes() for index in ingested.positions]
    assert files == sorted(FILES, key=store.hash_file)
    assert np.array_equal(read_pixels(ingested), list(map(PREPROCESSING.decode, files)))
    assert pa.ipc.open_file(store.get_store_path(ingested.key)).schema.names == ["pixels", "error"]
    (images / "bike").rename(images / "0 renamed")
    monkeypatch.setattr(Preprocessing, "decode", None)  # A second decoding would fail.
    assert ingest_domain(images).key == ingested.key


def test_digest_depends_only_on_contents_and_pixel_options(images):
    def get_digest(options):
        return store.hash_contents(read_domain(f"{images}{options}")).digest

    hashes = sorted(hashlib.sha256(data).digest()[:16] for data in FILES)
    stored_digest = hashlib.sha256(b"".join(hashes)).hexdigest()[:16]
    assert get_digest("") == get_digest("::level=1::alpha=composite::range=0:65535") == stored_digest
    assert len({stored_digest, get_digest("::alpha=ignore"), get_digest("::range=0:4095")}) == 3


def test_each_value_range_has_its_own_store(tmp_path):
    write_files(tmp_path / "deep", ["0.png"], [encode_image(np.full((4, 4), 4095, np.uint16))])
    for options, expected in (("", 255), ("::range=0:65535", 16)):
        assert store.ImageStore(ingest_domain(f"{tmp_path / 'deep'}{options}").key).take([0]).max() == expected


def test_unreadable_images_are_skipped_up_to_one_percent(images):
    (images / "bike" / "bad.jpg").write_text("?")
    for ingested in (ingest_domain(images), ingest_domain(images)):
        assert [image.path for image in ingested.skipped] == ["bike/bad.jpg"]
        assert len(store.ImageStore(ingested.key)) == len(ingested.positions) == 120
    (images / "bike" / "missing.jpg").symlink_to("nowhere")
    with pytest.raises(InputError, match="more than 1%"):
        ingest_domain(images)


def test_insufficient_disk_space_is_refused(images, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match="RAYSFDA_CACHE"):
        ingest_domain(images)


@pytest.mark.parametrize("modify", [lambda file: file.write_text("new"), lambda file: file.unlink()])
def test_file_modified_after_hashing_leaves_no_store(images, cache_directory, modify):
    contents = store.hash_contents(read_domain(images))
    modify(images / "bike" / "0.png")
    with pytest.raises(InputError, match="changed"):
        store.ingest_images(contents, PREPROCESSING)
    assert {file.suffix for file in cache_directory.iterdir()} <= {".lock"}


@pytest.mark.parametrize(
    ("corrupt", "keeps_modification_time"),
    [
        (lambda data: data[: len(data) // 2], True),
        (lambda data: b"", False),
        (lambda data: data[:30_000] + bytes(8192) + data[38_192:], True),
        (lambda data: data[:1500] + bytes([data[1500] ^ 1]) + data[1501:], False),
    ],
    ids=["truncated", "emptied", "zeroed blocks", "one bit written"],
)
def test_corrupt_store_is_rebuilt(images, corrupt, keeps_modification_time):
    ingested = ingest_domain(images)
    expected = read_pixels(ingested)
    path = store.get_store_path(ingested.key)
    modified_ns = path.stat().st_mtime_ns
    path.write_bytes(corrupt(path.read_bytes()))
    if keeps_modification_time:
        os.utime(path, ns=(modified_ns, modified_ns))
    assert not store.has_store(ingested.key)
    assert np.array_equal(read_pixels(ingest_domain(images)), expected)
    assert store.has_store(ingested.key)


def test_features_are_cached_and_recomputed_if_corrupt(cache_directory):
    assert cache.get_cached_features(KEYS[0], lambda: np.full(9, 1)).tolist() == [1] * 9
    assert cache.get_cached_features(KEYS[0], lambda: np.full(9, 2)).tolist() == [1] * 9
    os.truncate(cache_directory / f"{KEYS[0]}.features.npz", 50)
    assert cache.get_cached_features(KEYS[0], lambda: np.full(9, 3)).tolist() == [3] * 9


def test_only_the_owner_can_access_cached_files(images, cache_directory, monkeypatch):
    ingest_domain(images)
    cache.get_cached_features(KEYS[0], lambda: np.ones(9))
    for name in ("printed", "handwritten", "weathered"):
        monkeypatch.setattr(demo, f"_generate_{name}", lambda rng: [(0, demo._render_digit(0, rng))])
    demo.generate_demo_domains()
    paths = list(cache_directory.rglob("*"))
    assert {".arrow", ".npz", ".png"} <= {path.suffix for path in paths}
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_limit_evicts_the_least_recently_used_entry(monkeypatch):
    monkeypatch.setenv("RAYSFDA_CACHE_LIMIT_GB", "3e-6")
    for index, key in enumerate(KEYS[:3]):
        create_unused_store(key, last_used=index)
    with cache.release_entries_on_exit():
        assert store.has_store(KEYS[0])
    create_unused_store(KEYS[3], last_used=3)
    assert list_keys() == [KEYS[2], KEYS[3], KEYS[0]]
    assert [entry["name"] for entry in prune_cache(keep_gb=2e-6)["removed"]] == [f"{KEYS[2]}.arrow"]


def test_limit_does_not_evict_entries_of_the_current_run(images, monkeypatch):
    monkeypatch.setenv("RAYSFDA_CACHE_LIMIT_GB", "0")
    with cache.release_entries_on_exit():
        keys = [ingest_domain(images / name).key for name in ("bike", "cat")]
        assert len(store.ImageStore(*keys)) == len(FILES)
    assert len(prune_cache()["removed"]) == 2


def test_prune_skips_entries_of_a_live_process_and_unrelated_files(cache_directory):
    create_unused_store(KEYS[0], last_used=0)
    create_unused_store(KEYS[1], last_used=1)
    write_files(cache_directory, ["results.arrow", f"{KEYS[2]}.arrow.partial"])
    code = f"from raysfda.data.cache import acquire_entry; print(acquire_entry('{KEYS[0]}.arrow'), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"True\n"
        remaining = prune_cache()["entries"]
        process.kill()
    assert [(entry["name"], entry["in_use"]) for entry in remaining] == [(f"{KEYS[0]}.arrow", True)]
    assert prune_cache()["bytes"] == 0
    assert [file.name for file in cache_directory.iterdir() if file.suffix != ".lock"] == ["results.arrow"]


def test_invalid_limit_is_refused(monkeypatch):
    monkeypatch.setenv("RAYSFDA_CACHE_LIMIT_GB", "lots")
    with pytest.raises(InputError, match="RAYSFDA_CACHE_LIMIT_GB"):
        list_cache()
