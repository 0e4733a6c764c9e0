"""Label grouping and class matching, by example and by seeded property tests."""

import json
import random
from collections import Counter

import pytest
from data_files import read_contents, write_files, write_lines, write_parquet_shard, write_tar

from raysfda.data.class_names import normalize_class_name, read_class_file
from raysfda.data.classes import UNLABELLED, get_source_classes, match_labels
from raysfda.data.domains import read_domain
from raysfda.errors import InputError
from raysfda.storage import StoragePath


def write_csv(directory, labels_by_path, header="path,label"):
    write_files(directory, labels_by_path)
    rows = [f"{path},{label}" for path, label in labels_by_path.items()]
    return write_lines(directory / "labels.csv", [header, *rows])


def write_flat_csv(directory, labels):
    return write_csv(directory, {f"{index}.png": label for index, label in enumerate(labels)})


def get_matches(domain, classes):
    return match_labels(read_domain(domain), classes).tolist()


@pytest.mark.parametrize(
    "labels_by_path",
    [
        {f"train/{index}.png": 0 for index in range(19)} | {"val/0.png": 1},
        {f"{['cat', 'dog'][index % 2]}/{index}.png": (index + (index < 8)) % 2 for index in range(100)},
        {"cat/0.png": 0, "dog/0.png": 1, "dog/1.png": 1, "puppy/0.png": 1},
        {"images/0.png": 3, "images/1.png": ""},
    ],
    ids=["splits", "corrected rows", "two directories for one label", "one labeled row"],
)
def test_numbers_keep_their_names_unless_directories_correspond_exactly(tmp_path, labels_by_path):
    listing = read_domain(write_csv(tmp_path, labels_by_path))
    assert listing.labels == [str(label) or None for label in labels_by_path.values()]
    assert set(match_labels(listing, ["cat", "dog"])) == {UNLABELLED}


def test_single_number_takes_its_directory_only_if_the_model_has_that_class(tmp_path):
    file = write_csv(tmp_path, {"dog/0.png": 5, "dog/1.png": 5, "cat/0.png": -1})
    assert get_matches(file, ["cat", "dog"]) == [1, 1, UNLABELLED]


def test_unknown_label_column_is_not_replaced_by_directories(tmp_path):
    file = write_csv(tmp_path, {"north/0.png": "cat", "north/1.png": "dog", "south/0.png": "cat"}, "path,species")
    with pytest.raises(InputError, match=r"::label=species.*::level=-1"):
        get_source_classes([read_domain(file)])
    assert read_domain(f"{file}::label=species").labels == ["cat", "dog", "cat"]
    assert read_domain(f"{file}::level=-1").labels == ["north", "north", "south"]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["test/0.png", "train/cat/0.png", "train/dog/0.png"], [None, "cat", "dog"]),
        (["Testing/0.png", "Training/0.png"], [None, None]),
        (["cat/test/0.png", "cat/train/0.png", "dog/train/0.png"], ["cat", "cat", "dog"]),
        (["seg_test/seg_test/cat/0.png", "seg_train/seg_train/dog/0.png"], ["cat", "dog"]),
    ],
)
def test_split_directories_are_not_classes(tmp_path, paths, expected):
    listing = read_domain(write_files(tmp_path, paths))
    assert listing.labels == expected
    with pytest.raises(InputError, match="::split="):
        get_source_classes([listing])


@pytest.mark.parametrize("names", [["bus", "train"], ["invalid", "valid"], ["bullet_train", "cat", "test_tube"]])
def test_classes_may_resemble_split_names(tmp_path, names):
    write_files(tmp_path, [f"{name}/0.png" for name in names])
    assert get_source_classes([read_domain(tmp_path)]) == names


def test_metadata_files_label_a_directory(tmp_path):
    write_files(tmp_path, ["test/0.png", "train/0.png", "train/1.png"])
    write_lines(tmp_path / "train" / "metadata.csv", ["file_name,label", "1.png,dog", "0.png,cat"])
    write_lines(tmp_path / "test" / "metadata.jsonl", ['{"file_name": "0.png", "label": "dog"}'])
    assert read_domain(tmp_path).labels == ["dog", "cat", "dog"]
    with pytest.raises(InputError, match="'test', 'train'"):
        get_source_classes([read_domain(tmp_path)])
    assert read_domain(f"{tmp_path}::split=train").labels == read_domain(tmp_path / "train").labels == ["cat", "dog"]


@pytest.mark.parametrize("row", ["other.png,cat", "0.png,cat,dog"])
def test_invalid_metadata_file_is_refused_only_as_a_source(tmp_path, row):
    write_lines(write_files(tmp_path, ["0.png"]) / "metadata.csv", ["file_name,label", row])
    listing = read_domain(tmp_path)
    assert listing.labels == [None]
    with pytest.raises(InputError, match=r"metadata\.csv"):
        get_source_classes([listing])


def test_two_directory_levels_need_the_level_option_or_a_model(tmp_path):
    write_files(tmp_path, [f"{style}/{name}/0.png" for style in ("art", "photo") for name in ("cat", "dog")])
    with pytest.raises(InputError, match=r"::level=1 .*'art'.*::level=2 if 'cat'"):
        get_source_classes([read_domain(tmp_path)])
    assert get_source_classes([read_domain(f"{tmp_path}::level=2")]) == ["cat", "dog"]
    assert get_matches(tmp_path, ["dog", "cat"]) == [1, 0, 1, 0]


def test_unmatched_directories_count_as_unlabeled(tmp_path, caplog):
    write_files(tmp_path, ["june/0.png", "may/0.png"])
    assert get_matches(tmp_path / "may", ["cat", "dog"]) == [UNLABELLED]
    assert not caplog.text
    assert get_matches(tmp_path, ["cat", "dog"]) == [UNLABELLED] * 2
    assert "counts as unlabelled" in caplog.text


def test_numbers_match_by_name_and_ambiguous_numbering_is_refused(tmp_path):
    file = write_flat_csv(tmp_path, [1, 2])
    assert get_matches(file, ["cat", "dog", "fox"]) == [UNLABELLED] * 2
    assert get_matches(file, ["2", "01"]) == [1, 0]
    for classes in (["0", "1"], ["0", "1", "2"]):
        with pytest.raises(InputError, match="::offset=-1"):
            get_matches(file, classes)
    assert get_matches(f"{file}::offset=-1", ["0", "1", "2"]) == [0, 1]
    assert get_matches(f"{file}::offset=0", ["0", "1", "2"]) == [1, 2]


def test_classes_option_names_the_numbers(tmp_path):
    domain = f"{write_flat_csv(tmp_path, [1, 2])}::classes={tmp_path / 'names.txt'}"
    write_lines(tmp_path / "names.txt", ["2 dog", "1 cat", "3 fox"])
    assert read_domain(domain).labels == ["cat", "dog"]
    for names in (["cat", "dog"], ["cat", "dog", "fox"]):
        write_lines(tmp_path / "names.txt", names)
        with pytest.raises(InputError, match="::offset="):
            read_domain(domain)
        assert read_domain(f"{domain}::offset=-1").labels == ["cat", "dog"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "1 dog\n2 red fox\n", (["dog", "red fox"], 1)),
        ("a.txt", "1: dog\n0: cat\n", (["cat", "dog"], 0)),
        ("a.txt", "1 euro\n2 euro\n", (["1 euro", "2 euro"], None)),
        ("a.json", '{"dog": 1, "cat": 0}', (["cat", "dog"], 0)),
        ("a.json", '{"2": "dog", "1": "cat"}', (["cat", "dog"], 1)),
    ],
)
def test_class_file_formats(tmp_path, name, text, expected):
    assert read_class_file(StoragePath.parse(write_lines(tmp_path / name, [text]))) == expected


@pytest.mark.parametrize(("name", "text"), [("a.txt", "1 dog\n3 cat"), ("a.json", '{"dog": 0, "cat": 0}')])
def test_class_file_with_inconsistent_numbers_is_refused(tmp_path, name, text):
    with pytest.raises(InputError, match=name):
        read_class_file(StoragePath.parse(write_lines(tmp_path / name, [text])))


def test_class_name_normalization():
    equal_names = ("Alarm_Clock", "alarm clock", "AlarmClock", "alarm-clock ")
    distinct_names = ("1_12", "11_2", "112", "A-", "A", "A+", "-1", "1")
    assert len(set(map(normalize_class_name, equal_names))) == 1
    assert len(set(map(normalize_class_name, distinct_names))) == len(distinct_names)


def test_directories_that_differ_by_case_are_distinct_classes(tmp_path):
    listing = read_domain(write_csv(tmp_path, {"Cardigan/0.png": 0, "cardigan/1.png": 1}))
    assert get_source_classes([listing]) == ["Cardigan", "cardigan"]
    assert match_labels(listing, ["cardigan", "Cardigan"]).tolist() == [1, 0]
    assert match_labels(listing, ["cardigan", "dog"]).tolist() == [UNLABELLED, 0]


def test_typed_labels_that_differ_by_case_need_the_case_option_as_a_source(tmp_path):
    file = write_flat_csv(tmp_path, ["Dog", "dog", "cat"])
    with pytest.raises(InputError, match=r"::case=ignore.*::case=match"):
        get_source_classes([read_domain(file)])
    assert get_source_classes([read_domain(f"{file}::case=ignore")]) == ["cat", "dog"]
    assert get_source_classes([read_domain(f"{file}::case=match")]) == ["cat", "Dog", "dog"]
    assert get_matches(file, ["cat", "DOG"]) == [1, 1, 0]


def test_sources_that_spell_a_class_differently_share_it(tmp_path):
    first = read_domain(write_flat_csv(tmp_path / "first", ["Red_Fox", "cat"]))
    second = read_domain(write_flat_csv(tmp_path / "second", ["red fox", "dog"]))
    assert get_source_classes([first, second]) == ["cat", "dog", "Red_Fox"]


def test_repeated_class_name_is_matched_by_index_suffix(tmp_path):
    classes = ["crane", "dog", "crane"]
    assert get_matches(write_flat_csv(tmp_path, ["dog", "crane (2)"]), classes) == [1, 2]
    shard = write_parquet_shard(tmp_path / "a.parquet", [b"a", b"b"], {"label": classes}, label=[2, 0])
    assert get_matches(shard, classes) == [2, 0]
    with pytest.raises(InputError, match=r"'crane \(0\)' or 'crane \(2\)'"):
        get_matches(write_flat_csv(tmp_path, ["crane"]), classes)


NAMES = ["cat", "red fox", "Alarm_Clock", "train", "Cardigan", "cardigan", "Boeing 737", "café", "7up"]
DIRECTORY_LAYOUTS = {
    "flat": lambda name, rng: "",
    "class": lambda name, rng: f"{name}/",
    "split and class": lambda name, rng: f"{rng.choice(['train', 'val'])}/{name}/",
    "split": lambda name, rng: rng.choice(["train/"] * 9 + ["val/"]),
    "site": lambda name, rng: rng.choice(["north/", "south/"]),
    "misfiled": lambda name, rng: f"{name if rng.random() < 0.9 else 'cat'}/",
}


def write_random_domain(directory, rng):
    """Return a domain argument, each file's true class by contents, and whether it states names."""
    classes = rng.sample(NAMES, rng.randint(2, 4))
    true_labels = classes + rng.choices(classes, weights=[8] + [1] * (len(classes) - 1), k=rng.randint(4, 16))
    rng.shuffle(true_labels)
    form = rng.choice(["directory", "metadata", "list", "boxes", "csv", "one-hot", "jsonl", "parquet", "tar"])
    layout = rng.choice(["class", "split and class"] if form == "directory" else list(DIRECTORY_LAYOUTS))
    paths = [f"{DIRECTORY_LAYOUTS[layout](name, rng)}{index}.png" for index, name in enumerate(true_labels)]
    states_names = form in ("directory", "one-hot", "parquet") or rng.random() < 0.5
    first_number = rng.randint(0, 1)
    labels = true_labels if states_names else [classes.index(name) + first_number for name in true_labels]
    rows = list(zip(paths, labels, strict=True))
    column = rng.choice(["label", "class", "species"])
    if form not in ("parquet", "tar"):
        write_files(directory, paths)
    domain = directory
    if form in ("csv", "metadata"):
        lines = [f"file_name,{column}", *(f"{path},{label}" for path, label in rows)]
        file = write_lines(directory / "metadata.csv", lines)
        domain = file if form == "csv" else directory
    elif form in ("list", "boxes"):
        boxes = [" {} {} {} {}".format(*rng.sample(range(99), 4)) * (form == "boxes") for _ in rows]
        lines = [f"{path} {label}{box}" for (path, label), box in zip(rows, boxes, strict=True)]
        domain = write_lines(directory / "list.txt", lines)
    elif form == "one-hot":
        lines = [",".join([path, *(str(int(name == label)) for name in classes)]) for path, label in rows]
        domain = write_lines(directory / "table.csv", [",".join(["path", *classes]), *lines])
    elif form == "jsonl":
        domain = write_lines(directory / "a.jsonl", [json.dumps({"path": path, column: label}) for path, label in rows])
    elif form == "parquet":
        indices = {column: list(map(classes.index, labels))}
        write_parquet_shard(directory / "0.parquet", map(str.encode, paths), {column: classes}, **indices)
    elif form == "tar":
        members = []
        for path, label in rows:
            members += [(path, path.encode()), (path.replace(".png", ".cls"), str(label).encode())]
        write_tar(directory / "0.tar", members)
    return domain, dict(zip(map(str.encode, paths), true_labels, strict=True)), states_names


def test_random_layouts_give_the_true_classes_or_a_refusal(tmp_path):
    outcomes = Counter()
    for seed in range(400):
        domain, true_labels, states_names = write_random_domain(tmp_path / str(seed), random.Random(seed))
        listing = read_domain(domain)
        try:
            classes = get_source_classes([listing])
        except InputError as error:
            assert "::" in str(error), f"seed {seed}: the refusal names no option"
            outcomes["refused"] += 1
            continue
        names = [classes[index] for index in match_labels(listing, classes)]
        expected = [true_labels[contents] for contents in read_contents(listing)]
        assert len(expected) == len(true_labels), f"seed {seed}"
        assert len(set(zip(names, expected, strict=True))) == len(classes) == len(set(expected)), f"seed {seed}"
        assert names == expected or not states_names, f"seed {seed}"
        outcomes["read"] += 1
    assert outcomes["read"] > 3 * outcomes["refused"] > 0


def test_random_layouts_never_match_a_wrong_class(tmp_path):
    matched_count = 0
    for seed in range(400, 700):
        rng = random.Random(seed)
        domain, true_labels, _ = write_random_domain(tmp_path / str(seed), rng)
        respell = rng.choice([str, lambda name: name.replace(" ", "_"), lambda name: name.replace("_", "-")])
        model_classes = rng.sample(NAMES, len(NAMES))
        listing = read_domain(domain)
        indices = match_labels(listing, list(map(respell, model_classes)))
        if (indices != UNLABELLED).any():
            expected = [model_classes.index(true_labels[contents]) for contents in read_contents(listing)]
            assert indices.tolist() == expected, f"seed {seed}"
            matched_count += 1
    assert matched_count > 150
