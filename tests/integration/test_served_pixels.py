"""The served model interprets pixels as `predict` does."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from unit.data.data_files import create_pixels, encode_image, write_files

from raysfda import api
from raysfda.data import pixels
from raysfda.models import classifier, resizing
from raysfda.tracking.served_model import ImageClassifier

GRAY_IMAGES = [create_pixels(0, channel_count=1), create_pixels(1, channel_count=1) // 5]


@pytest.fixture(scope="module")
def served_model(source_model):
    model = ImageClassifier()
    artifacts = {"model": source_model, "classifier": classifier.__file__, "pixels": pixels.__file__}
    artifacts["resizing"] = resizing.__file__
    model.load_context(SimpleNamespace(artifacts=artifacts))
    return model


def encode_16_bit_images(white):
    return [encode_image(np.round(image / 255 * white).astype(np.uint16)) for image in GRAY_IMAGES]


@pytest.mark.parametrize(
    ("files", "params", "expected_images"),
    [
        (encode_16_bit_images(4095), {}, GRAY_IMAGES),
        (encode_16_bit_images(3000), {"range": "0:3000"}, GRAY_IMAGES),
        ([encode_image(create_pixels(0, 4))], {"alpha": "ignore"}, [create_pixels(0, 4)[..., :3]]),
        ([b"P2 2 1 255 0 200\n"], {}, [np.array([[0, 200]], np.uint8)]),
    ],
    ids=["inferred range", "explicit range", "fourth band", "plain-text PGM"],
)
def test_served_model_and_predict_match_the_8_bit_image(
    served_model, source_model, tmp_path, files, params, expected_images
):
    paths = [f"{index}.png" for index in range(len(files))]
    reference = write_files(tmp_path / "reference", paths, list(map(encode_image, expected_images)))
    expected = api.predict(source_model, reference)
    options = "".join(f"::{key}={value}" for key, value in params.items())
    predicted = api.predict(source_model, f"{write_files(tmp_path / 'images', paths, files)}{options}")
    for actual in (predicted, served_model.predict(None, pd.DataFrame({"image": files}), params)):
        assert actual["label"].tolist() == expected["label"].tolist()
        np.testing.assert_allclose(actual["confidence"], expected["confidence"], rtol=0, atol=1e-6)


def test_served_model_refuses_an_ambiguous_range(served_model):
    with pytest.raises(ValueError, match="parameter range"):
        served_model.predict(None, pd.DataFrame({"image": encode_16_bit_images(3000)}))
