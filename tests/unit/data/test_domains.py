"""Each domain format gives the same images and labels, or an error that names the cause."""

import json
import shutil
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_files import (
    create_pixels,
    encode_image,
    read_contents,
    write_files,
    write_lines,
    write_parquet_shard,
    write_tar,
)

from raysfda.data.classes import get_source_classes, match_labels
from raysfda.data.domains import format_absolute_domain, read_domain
from raysfda.data.inspection import inspect_domains
from raysfda.data.pixels import get_default_preprocessing
from raysfda.data.spreadsheets import escape_csv_formula, unescape_csv_formula
from raysfda.errors import InputError

PATHS = ["Alarm_Clock/1.jpg", "Alarm_Clock/two words.JPG", "café/3.png", "café/4.png"]
CONTENTS = [encode_image(create_pixels(seed)) for seed in range(4)]
CLASSES = ["zebra", "CAFÉ", "alarm clock"]
LABELS = [2, 2, 1, 1]
CLASS_LABEL = {"label": ["Alarm_Clock", "café"]}
LIST = "".join(f"Real World/{path} {label}\n" for path, label in zip(PATHS, "0011", strict=True))
TABLE = "path,label\n" + "".join(f"{path},{path.split('/')[0]}\n" for path in PATHS)


@pytest.fixture
def root(tmp_path):
    return write_files(tmp_path / "Real World", PATHS, CONTENTS)


def read_and_match(domain, **options):
    listing = read_domain(domain, **options)
    return read_contents(listing), match_labels(listing, CLASSES).tolist()


def test_directory_ignores_system_files_wrappers_and_link_cycles(root, tmp_path):
    ignored = [".DS_Store", "café/._3.png", "Thumbs.db", "__MACOSX/a/1.jpg", ".cache/1.jpg", "README.md"]
    write_files(root, ignored)
    (root / "café" / "loop").symlink_to(root)
    (tmp_path / "office").mkdir()
    (tmp_path / "office" / "images").symlink_to(root)
    for domain in (root, f"{root}/", tmp_path / "office"):
        assert read_and_match(domain) == (CONTENTS, LABELS)


def test_domain_argument_has_name_path_and_options(root, monkeypatch):
    assert read_domain(root).name == read_domain(f"{root}::level=1").name == "Real World"
    assert read_domain(f"mine={root}::level=1::alpha=ignore").name == "mine"
    assert read_domain(root.rename(root.with_name("a::b=c"))).name == "a::b=c"
    monkeypatch.chdir(root.parent)
    expected = f"x={root.parent}/x::classes={root.parent}/names.txt::range=0:4095"
    assert format_absolute_domain("x::classes=names.txt::range=0:4095") == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("splt=train", "Did you mean 'split'"),
        ("split=train", "no split 'train'"),
        ("level=0", "1 is the first"),
        ("level=5", "selects no directory"),
        ("range=4095", "BLACK:WHITE"),
        ("alpha=", "exactly one value"),
        ("label=species", "column 'species'"),
        ("offset=1", "integer labels"),
        ("format=parquet", "no images in format parquet"),
    ],
)
def test_invalid_option_is_refused(root, options, message):
    with pytest.raises(InputError, match=message):
        read_domain(f"{root}::{options}")


@pytest.mark.parametrize(
    "text",
    [
        LIST,
        LIST.replace(" 1\n", " 2\n").replace(" 0\n", " 1\n"),
        LIST.replace(" 0\n", " 12\n"),
        LIST.replace(" 0\n", "\n").replace(" 1\n", "\n"),
        "\ufeff" + LIST.replace("\n", " \r\n\r\n"),
        LIST.replace(" 0", "\t0").replace("/", "\\"),
        unicodedata.normalize("NFD", LIST),
        "# path label\n" + LIST.rstrip(),
    ],
)
def test_list_variants(root, text):
    file = write_files(root.parent / "lists", ["real.txt"], [text.encode()]) / "real.txt"
    assert read_and_match(file) == (CONTENTS, LABELS)


def test_list_with_absolute_paths_or_data_root(root, tmp_path):
    absolute_list = write_lines(tmp_path / "absolute.txt", [root / path for path in reversed(PATHS)])
    assert read_and_match(absolute_list) == (CONTENTS[::-1], LABELS[::-1])
    relative_list = write_lines(tmp_path / "relative.txt", PATHS)
    assert read_and_match(relative_list, data_root=root) == (CONTENTS, LABELS)
    with pytest.raises(InputError, match="--data-root"):
        read_domain(relative_list)


@pytest.mark.parametrize("prefix", ["/home/author/Real World/", "D:\\data\\renamed\\", "../data/"])
def test_data_root_replaces_the_prefix_from_another_machine(root, tmp_path, prefix):
    file = write_lines(tmp_path / "list.txt", [prefix + path for path in PATHS])
    assert read_and_match(file, data_root=root) == (CONTENTS, LABELS)


def test_data_root_does_not_substitute_a_sibling_domain(root, tmp_path):
    write_files(tmp_path / "Clipart", PATHS)
    file = write_lines(tmp_path / "list.txt", [f"/author/Clipart/{path}" for path in PATHS])
    with pytest.raises(InputError, match="not under --data-root"):
        read_domain(file, data_root=root)


@pytest.mark.parametrize(
    ("remainders", "expected"),
    [
        (["0 1 2 30 28", "0 2 2 31 28", "1 3 2 32 28"], ["0", "0", "1"]),
        (["0,.5,.5,.2,.1", "0,.4,.5,.2,.2", "1,.5,.3,.2,.3"], ["0", "0", "1"]),
        (["red fox 1 2 30 28", "Boeing 737 2 2 31 28", "dog 0 0 9 9"], ["red fox", "Boeing 737", "dog"]),
        (["cat\t1\t2", "cat\t3\t4", "red fox\t5\t6"], ["cat", "cat", "red fox"]),
        (["cat 0.93", "cat 0.51", "dog 0.70"], ["cat", "cat", "dog"]),
        (["Boeing 737", "Boeing 737", "Boeing 747"], ["Boeing 737", "Boeing 737", "Boeing 747"]),
    ],
)
def test_list_ignores_numeric_columns_after_the_label(tmp_path, remainders, expected):
    write_files(tmp_path, ["0.png", "1.png", "2.png"])
    file = write_lines(tmp_path / "list.txt", [f"{index}.png {text}" for index, text in enumerate(remainders)])
    assert read_domain(file).labels == expected


@pytest.mark.parametrize(
    ("remainders", "column"),
    [(["1 2 30 28 0", "2 2 31 28 0", "3 2 32 28 1"], 6), (["0 5", "0 6", "1 5"], 2), (["0 a", "0 b", "1 a"], 2)],
)
def test_list_with_ambiguous_columns_needs_the_label_option(tmp_path, remainders, column):
    write_files(tmp_path, ["0.png", "1.png", "2.png"])
    file = write_lines(tmp_path / "list.txt", [f"{index}.png {text}" for index, text in enumerate(remainders)])
    with pytest.raises(InputError, match="::label="):
        get_source_classes([read_domain(file)])
    assert read_domain(f"{file}::label={column}").labels == ["0", "0", "1"]


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.replace(",", ";").replace("path;label", "File Name;LABEL"),
        "\ufeffMy images, June\n\n" + TABLE.replace("\n", "\r\n,\r\n"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",Alarm_Clock", ', "alarm clock"'),
        TABLE.replace(",Alarm_Clock", ",7.0").replace(",café", ",3"),
        TABLE.replace(",Alarm_Clock", ",1.2e+01").replace(",café", ",0.0e+00"),
        TABLE.replace("label", "species"),
        "path\n" + "\n".join(PATHS),
        "path,width\n" + "".join(f"{path},48\n" for path in PATHS),
    ],
)
def test_csv_variants(root, text):
    (root / "table.csv").write_text(text, newline="")
    assert read_and_match(root / "table.csv") == (CONTENTS, LABELS)


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.csv", ["id,label", "a0.v2,cat", "a1,dog", "a2,"]),
        ("a.txt", ["a0.v2 cat", "a1 dog", "a2"]),
        ("a.csv", ["file,species,", "a0.v2.jpg,cat,", "a1.png,dog,", "a2.jpg,N/A,"]),
        ("_classes.csv", ["filename, cat, dog", "a0.v2.jpg, 1, 0", "a1.png, 0, 1", "a2.jpg, 0, 0"]),
        ("a.csv", ["image_id,dog,cat", "a0.v2,0.0,1.0", "a1,1.0,0.0", "a2,,"]),
        (
            "metadata.jsonl",
            ['{"file_name": "a0.v2.jpg", "label": "cat"}', '{"label": ["dog"], "id": "a1"}', '{"id": "a2"}'],
        ),
    ],
)
def test_tables_over_a_flat_directory(tmp_path, name, lines):
    paths = ["a0.v2.jpg", "a1.png", "a2.jpg"]
    listing = read_domain(write_lines(write_files(tmp_path, paths) / name, lines))
    assert read_contents(listing) == [path.encode() for path in paths]
    assert listing.labels == ["cat", "dog", None]


def test_id_that_matches_two_files_is_refused(tmp_path):
    write_files(tmp_path, ["a.jpg", "a.png"])
    with pytest.raises(InputError, match=r"'a\.jpg', 'a\.png'"):
        read_domain(write_lines(tmp_path / "a.csv", ["id,label", "a,cat"]))


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("a.csv", ["path,cat,dog", "0.png,1,1", "1.png,0,1"], "not one-hot"),
        ("a.csv", ["path,species,site", "0.png,cat,north", "1.png,dog,north"], "'species', 'site'"),
        ("a.jsonl", ['{"path": "0.png", "labels": [1, 2]}'], "several values"),
    ],
)
def test_ambiguous_table_is_unlabeled_and_refused_as_source(tmp_path, name, lines, message):
    listing = read_domain(write_lines(write_files(tmp_path, ["0.png", "1.png"]) / name, lines))
    assert not any(listing.labels)
    with pytest.raises(InputError, match=message):
        get_source_classes([listing])


def test_split_column_selects_rows(root):
    rows = [f"{path},{split},{index // 2}" for index, (path, split) in enumerate(zip(PATHS, "abab", strict=True))]
    file = write_lines(root / "table.csv", ["path,split,label", *rows])
    with pytest.raises(InputError, match="splits 'a', 'b'"):
        get_source_classes([read_domain(file)])
    assert read_and_match(f"{file}::split=b") == (CONTENTS[1::2], [2, 1])
    assert get_source_classes([read_domain(f"{file}::split=a+b")]) == ["Alarm_Clock", "café"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", TABLE.encode("cp1252"), "not UTF-8"),
        ("a.csv", b"where,what\nx.jpg,1\n", "path column"),
        ("a.csv", b"path,label\nx,y.jpg,dog\n", "more cells"),
        ("a.csv", b"path,label\n", "no images"),
        ("a.csv", b"path,label\nx\0.jpg,dog\n", "NUL"),
        ("a.txt", b"x.jpg 1\nnonsense\n", "line 2"),
        ("a.jsonl", b'{"path": "x.jpg"}\n{"path": \n', "line 2"),
        ("a.jsonl", b"[1]\n", "no path column"),
        ("a.parquet", b"PAR1", "Parquet"),
        ("a.tar", b"not a tar file", "tar file"),
        ("a.xlsx", b"PK", "save it as CSV"),
    ],
)
def test_invalid_file_error_names_the_cause(root, name, content, message):
    (root / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_domain(root / name)


def test_parquet_shards_use_their_own_class_names(tmp_path):
    write_parquet_shard(tmp_path / "0.parquet", CONTENTS[:2], CLASS_LABEL, label=[0, 0])
    write_parquet_shard(tmp_path / "1.parquet", CONTENTS[2:], {"label": ["café", "Alarm_Clock"]}, label=[0, -1])
    assert read_and_match(tmp_path) == (CONTENTS, [2, 2, 1, -1])


def test_parquet_with_domain_column_or_path_column(root):
    file = root / "all.parquet"
    write_parquet_shard(file, CONTENTS, CLASS_LABEL, label=[0, 0, 1, 1], domain=["art", "photo"] * 2)
    assert read_and_match(f"photo={file}") == (CONTENTS[1::2], [2, 1])
    with pytest.raises(InputError, match="'art', 'photo'"):
        read_domain(file)
    pq.write_table(pa.table({"path": PATHS, "label": [5, 5, 6, 6]}), root / "paths.parquet")
    assert read_and_match(root / "paths.parquet") == (CONTENTS, LABELS)


def test_parquet_class_label_column_may_have_any_name(tmp_path):
    columns = {"species": [0, 0, 1, 1], "site": list("abab"), "embedding": [[0.5, 0.5]] * 4}
    file = write_parquet_shard(tmp_path / "a.parquet", CONTENTS, {"species": CLASS_LABEL["label"]}, **columns)
    assert read_and_match(file) == (CONTENTS, LABELS)
    class_names = {"fine": CLASS_LABEL["label"], "coarse": ["thing"]}
    write_parquet_shard(file, CONTENTS, class_names, fine=[0, 0, 1, 1], coarse=[0] * 4)
    with pytest.raises(InputError, match="'fine', 'coarse'"):
        get_source_classes([read_domain(file)])
    assert read_and_match(f"{file}::label=fine") == (CONTENTS, LABELS)


@pytest.mark.parametrize("template", ["data/{}-00000-of-00001.parquet", "{}/0000.parquet", "pets_{}.parquet"])
def test_parquet_splits_are_not_pooled(tmp_path, template):
    write_parquet_shard(tmp_path / template.format("train"), CONTENTS[:3], CLASS_LABEL, label=[0, 0, 1])
    write_parquet_shard(tmp_path / template.format("test"), CONTENTS[3:], CLASS_LABEL, label=[1])
    with pytest.raises(InputError, match="'test', 'train'"):
        read_domain(tmp_path)
    assert read_and_match(f"{tmp_path}::split=train") == (CONTENTS[:3], LABELS[:3])
    assert len(read_domain(f"{tmp_path}::split=all").paths) == 4


def test_shards_beside_an_image_need_the_format_option(tmp_path):
    write_parquet_shard(tmp_path / "data" / "0.parquet", CONTENTS, CLASS_LABEL, label=[0, 0, 1, 1])
    write_files(tmp_path, ["banner.png"])
    with pytest.raises(InputError, match=r"::format=images.*banner\.png.*::format=parquet"):
        read_domain(tmp_path)
    assert read_and_match(f"{tmp_path}::format=parquet") == (CONTENTS, LABELS)


def test_images_beside_their_archive_and_predictions_are_one_data_set(root):
    write_tar(root / "download.tar", zip(PATHS, CONTENTS, strict=True))
    pq.write_table(pa.table({"path": PATHS}), root / "predictions.parquet")
    assert read_and_match(root) == read_and_match(root / "download.tar") == (CONTENTS, LABELS)


@pytest.mark.parametrize(
    ("extension", "annotations", "expected"),
    [
        ("cls", ["0", "0\n", "1", "1"], ["0", "0", "1", "1"]),
        ("json", [json.dumps({"label": name, "width": 48}) for name in "aabb"], list("aabb")),
    ],
)
def test_webdataset_shards(tmp_path, extension, annotations, expected):
    members = []
    for index, annotation in enumerate(annotations):
        members += [(f"{index}.{extension}", annotation.encode()), (f"{index}.jpg", CONTENTS[index])]
    write_tar(tmp_path / "shard-000000.tar", members[:4])
    write_tar(tmp_path / "shard-000001.tar", members[4:])
    listing = read_domain(tmp_path)
    assert (read_contents(listing), listing.labels) == (CONTENTS, expected)


def test_webdataset_with_two_images_in_a_sample_needs_the_image_option(tmp_path):
    file = write_tar(tmp_path / "0.tar", [("0.jpg", b"photo"), ("0.mask.png", b"mask"), ("0.cls", b"1")])
    with pytest.raises(InputError, match="::image=jpg"):
        read_domain(file)
    assert read_contents(read_domain(f"{file}::image=jpg")) == [b"photo"]


def test_webdataset_with_separated_sample_files_is_refused(tmp_path):
    file = write_tar(tmp_path / "0.tar", [("0.jpg", b"a"), ("1.jpg", b"b"), ("0.cls", b"0"), ("1.cls", b"1")])
    with pytest.raises(InputError, match="not adjacent"):
        read_domain(file)


@pytest.mark.parametrize("size", [700, 1024, 1100])
def test_truncated_webdataset_is_refused(tmp_path, size):
    file = write_tar(tmp_path / "0.tar", [("0.jpg", b"x" * 500), ("1.jpg", b"y" * 500)])
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(InputError, match="not a complete"):
        read_domain(file)


def test_class_and_image_limits(root, monkeypatch):
    monkeypatch.setattr("raysfda.data.classes.MAX_CLASSES", 1)
    with pytest.raises(InputError, match="2 classes"):
        get_source_classes([read_domain(root)])
    monkeypatch.setattr("raysfda.data.listing.MAX_IMAGES", 3)
    with pytest.raises(InputError, match="more than 3 images"):
        read_domain(root)


def test_inspect_reports_classes_skipped_files_and_duplicates(root, tmp_path):
    shutil.copytree(root / "café", tmp_path / "other" / "CAFÉ")
    (tmp_path / "other" / "CAFÉ" / "empty.jpg").touch()
    summaries = inspect_domains([read_domain(root), read_domain(tmp_path / "other")], get_default_preprocessing(224))
    assert summaries["Real World"]["classes"] == {"Alarm_Clock": 2, "café": 2}
    other = summaries["other"]
    assert other["images"] == 2
    assert [image["path"] for image in other["skipped"]] == ["CAFÉ/empty.jpg"]
    assert other["missing_classes"] == ["Alarm_Clock"]
    assert other["duplicates"] == {"Real World": 2}
    assert other["store_bytes"] == pytest.approx(2 * 3 * 256**2, rel=0.01)


@pytest.mark.parametrize("text", ["=1+1", " =1+1", "\t@cat", "-", "cat", "'tis", "a=b", ""])
def test_csv_formula_escaping_round_trips(text):
    assert unescape_csv_formula(escape_csv_formula(text)) == text
    assert not escape_csv_formula(text).lstrip().startswith(("=", "+", "-", "@"))
