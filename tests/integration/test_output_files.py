"""`predict` and `export` never replace an input, and replace a user's file only on request."""

import shutil

import pandas as pd
import pytest
from unit.data.data_files import write_lines, write_parquet_shard, write_tar

from raysfda import api
from raysfda.errors import InputError


@pytest.fixture
def model(source_model, tmp_path):
    return shutil.copytree(source_model, tmp_path / "model")


@pytest.fixture
def images(domains, tmp_path):
    return shutil.copytree(domains["studio"] / "bike", tmp_path / "images")


def test_predict_never_replaces_an_input(model, images, tmp_path):
    contents = (images / "0.png").read_bytes()
    shard = write_parquet_shard(tmp_path / "shards" / "part0.parquet", [contents], {})
    archive = write_tar(tmp_path / "tars" / "0.tar", [("0.png", contents)])
    table = write_lines(images / "metadata.csv", ["path,label", "0.png,0"])
    class_file = write_lines(tmp_path / "names.csv", ["bike", "car"])
    cases = [
        (shard.parent, shard),
        (archive.parent, archive),
        (table, table),
        (table, images / "0.png"),
        (images, table),
        (images, images / "7.png"),
        (images, model / "manifest.json"),
        (f"{table}::classes={class_file}", class_file),
    ]
    for index, (domain, input_file) in enumerate(cases):
        original = input_file.read_bytes()
        (tmp_path / f"symbolic{index}.csv").symlink_to(input_file)
        (tmp_path / f"hard{index}.csv").hardlink_to(input_file)
        for output_file in (input_file, tmp_path / f"symbolic{index}.csv", tmp_path / f"hard{index}.csv"):
            with pytest.raises(InputError, match="would replace the input"):
                api.predict_to_file(model, domain, output_file, overwrite=True)
            assert output_file.read_bytes() == original


@pytest.mark.parametrize("name", ["predictions.csv", "predictions.parquet"])
def test_predict_replaces_only_its_own_unmodified_output(model, images, tmp_path, name):
    output_file = tmp_path / name
    api.predict_to_file(model, images / "0.png", output_file)
    first_output = output_file.read_bytes()
    api.predict_to_file(model, images, output_file)
    second_output = output_file.read_bytes()
    assert second_output != first_output
    edited_output = second_output.replace(b"0.png", b"9.png")
    for user_file, contents in ((output_file, edited_output), (tmp_path / f"copy-{name}", second_output)):
        user_file.write_bytes(contents)
        with pytest.raises(InputError, match="--overwrite"):
            api.predict_to_file(model, images / "0.png", user_file)
        assert user_file.read_bytes() == contents
        api.predict_to_file(model, images / "0.png", user_file, overwrite=True)
        assert user_file.read_bytes() == first_output


def test_predictions_beside_shards_are_not_read_as_a_shard(model, images, tmp_path):
    shard = write_parquet_shard(tmp_path / "shards" / "part0.parquet", [(images / "0.png").read_bytes()], {})
    for _ in range(2):
        api.predict_to_file(model, shard.parent, shard.with_name("predictions.parquet"))
    assert pd.read_parquet(shard.with_name("predictions.parquet"))["path"].tolist() == ["part0.parquet#0"]


def test_export_replaces_only_its_own_output(model, tmp_path):
    (tmp_path / "link.pt2").symlink_to(model / "weights.safetensors")
    with pytest.raises(InputError, match="would replace the input"):
        api.export(model, tmp_path / "link.pt2", overwrite=True)
    output_file = write_lines(tmp_path / "model.pt2", ["the user's model"])
    with pytest.raises(InputError, match="--overwrite"):
        api.export(model, output_file)
    assert output_file.read_text() == "the user's model\n"
    api.export(model, output_file, overwrite=True)
    api.export(model, output_file)
    assert output_file.read_bytes().startswith(b"PK")


def test_predict_lists_unreadable_images_and_continues(model, images, tmp_path, caplog):
    for index in range(7):
        (images / f"{index}.png").write_bytes(b"")
    api.predict_to_file(model, images, tmp_path / "predictions.csv")
    assert set(pd.read_csv(tmp_path / "predictions.csv")["path"]) == {f"{index}.png" for index in range(7, 16)}
    assert all(f"  {index}.png: " in caplog.text for index in range(7))
    with pytest.raises(InputError, match="no image can be read"):
        api.predict_to_file(model, images / "0.png", tmp_path / "empty.csv")
    assert not (tmp_path / "empty.csv").exists()
