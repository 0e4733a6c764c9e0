"""The code of a logged MLflow model. Each model has a copy, so it imports nothing from raysfda."""

import base64
import importlib.util
import json
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

BATCH_SIZE = 16
_BASE64 = re.compile(rb"(?!P[1-3]\s)[A-Za-z0-9+/=\s]*")  # A plain-text PPM has the same alphabet.


def _load_module(path: str) -> Any:
    """Import a file under a unique name, since models of different versions may share a process."""
    spec = importlib.util.spec_from_file_location(f"logged_{abs(hash(path))}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def _get_file_bytes(value: bytes) -> bytes:
    """MLflow's server decodes the base64 of a `dataframe_split` request, but not that of `inputs`."""
    return base64.b64decode(value) if _BASE64.fullmatch(value) else bytes(value)


class ImageClassifier(PythonModel):
    """Maps the bytes of image files to class names and confidences.

    The optional parameters `range` and `alpha` equal the domain options of the same names.
    """

    def load_context(self, context: Any) -> None:
        classifier = _load_module(context.artifacts["classifier"])
        self.pixels = _load_module(context.artifacts["pixels"])
        self.resizing = _load_module(context.artifacts["resizing"])
        directory = Path(context.artifacts["model"])
        manifest = json.loads((directory / "manifest.json").read_bytes())
        del manifest["format"], manifest["sha256"]
        spec = classifier.ModelSpec(**manifest)
        self.classes = np.array(spec.classes, object)
        self.image_settings = spec.preprocessing
        basic_names = spec.preprocessing.keys() - self.resizing.EXTENDED_FIELDS
        self.preprocessing = self.pixels.Preprocessing(**{name: spec.preprocessing[name] for name in basic_names})
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = classifier.Classifier(spec).eval()
        self.model.load_state_dict(safetensors.torch.load_file(directory / "weights.safetensors"))
        self.model.to(self.device, memory_format=torch.channels_last)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        values = pd.DataFrame(model_input).iloc[:, 0].tolist()
        pixel_format = self._make_pixel_format(values, params or {})
        class_indices = []
        confidences = []
        for start in range(0, len(values), BATCH_SIZE):
            squares = [self._decode_image(value, pixel_format) for value in values[start : start + BATCH_SIZE]]
            images = torch.from_numpy(self.preprocessing.crop_center(np.stack(squares)))
            with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                top1 = self.model(images.to(self.device)).softmax(1).max(1)
            class_indices += top1.indices.tolist()
            confidences += top1.values.tolist()
        return pd.DataFrame({"label": self.classes[class_indices], "confidence": confidences})

    def _make_pixel_format(self, values: list[bytes], params: dict[str, str]) -> Any:
        """Treat the images of one request as one domain."""
        alpha = params.get("alpha", "composite")
        if alpha not in ("composite", "ignore"):
            raise ValueError(f"alpha must be 'composite' or 'ignore', got {alpha!r}")
        value_range = self.pixels.parse_value_range(params["range"]) if params.get("range") else None
        return self.pixels.PixelFormat(lambda: map(_get_file_bytes, values), value_range, alpha == "ignore")

    def _decode_image(self, value: bytes, pixel_format: Any) -> np.ndarray:
        data = self.pixels.attach_pixel_format(_get_file_bytes(value), pixel_format)
        try:
            if self.resizing.EXTENDED_FIELDS & self.image_settings.keys():
                return self.resizing.resize_to_square(self.pixels.decode_image(data).image, self.image_settings)
            return self.preprocessing.decode(data)
        except self.pixels.AmbiguousRangeError as error:
            raise ValueError(f"{error}. Set the parameter range, such as '0:4095' for 12 bits.") from None


set_model(ImageClassifier())
