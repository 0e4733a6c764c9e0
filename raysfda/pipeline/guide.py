"""The guide stage: loading the guide's encoders, and embedding each target once."""

import logging
import os
from dataclasses import dataclass

from raysfda.data.pixels import Preprocessing
from raysfda.execution.runner import Runner
from raysfda.guide.graph import SOURCE_AS_GUIDE
from raysfda.models.backbones import ModelSettings, create_classifier
from raysfda.models.classifier import Classifier
from raysfda.models.directory import get_preprocessing, has_model, read_manifest, save_model
from raysfda.pipeline.plan import Plan
from raysfda.pipeline.roles import Target
from raysfda.runs.directory import SOURCE_MODEL
from raysfda.storage import StoragePath
from raysfda.training.passes import build_guide

_DOWNLOAD_REMEDY = (
    "To continue without downloading this guide: copy its config.json and model.safetensors into a directory and "
    "--set guide.model=DIRECTORY; or --set guide.model=source, which is weaker; or use a recipe other than guided "
    "with --select-by v_measure."
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GuideInputs:
    targets: list[Target]  # Those whose guide is not stored yet.
    encoders: list[Classifier | None]  # None stands for the source model.


def get_guide_path(plan: Plan, target: Target) -> StoragePath | None:
    return plan.run_directory.get_study_directory(target.name) / "guide.npz" if plan.needs_guide else None


def _load_encoder(name: str, image_size: int) -> Classifier | None:
    """Wrap the encoder in a classifier with an unused head, so that it reaches workers as a model directory."""
    if name == SOURCE_AS_GUIDE:
        return None
    settings = ModelSettings(backbone=f"local-dir:{os.path.abspath(name)}" if os.path.isdir(name) else name)
    uncropped = Preprocessing(image_size, resize=image_size, interpolation="bicubic")
    return create_classifier(settings, ["", ""], uncropped, seed=0, remedy=_DOWNLOAD_REMEDY)


def load_guide_inputs(plan: Plan) -> GuideInputs:
    """Download the encoders and decode the targets for them."""
    targets = [target for target in plan.data.targets if (path := get_guide_path(plan, target)) and not path.is_file()]
    settings = plan.config.guide
    names = [settings.model] if os.path.isdir(settings.model) else settings.model.split("+")
    encoders = [_load_encoder(name, settings.image_size) for name in names] if targets else []
    for target in targets:
        for encoder in filter(None, encoders):
            target.train.ensure_store(get_preprocessing(encoder.spec))
    return GuideInputs(targets, encoders)


def build_guides(plan: Plan, inputs: GuideInputs, runner: Runner) -> None:
    work_directory = plan.run_directory.work_directory / "guide"
    directories = []
    for index, encoder in enumerate(inputs.encoders):
        directory = work_directory / str(index) if encoder else plan.run_directory.get_model_directory(SOURCE_MODEL)
        if encoder and not has_model(directory):
            save_model(encoder, directory)
        directories.append(directory)
    inputs.encoders.clear()  # Frees the driver's memory for the search.
    for target in inputs.targets:
        logger.info(f"{target.name}: computing the guide's embeddings")
        store_keys = [target.train.ensure_store(get_preprocessing(read_manifest(path)[0])) for path in directories]
        views = list(zip(directories, store_keys, strict=True))
        runner.call_function(build_guide, store_keys, views, plan.config.precision, get_guide_path(plan, target))
    work_directory.delete_directory()
