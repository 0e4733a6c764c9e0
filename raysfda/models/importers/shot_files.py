"""The importer of SHOT's three files: source_F, source_B and source_C."""

from collections.abc import Sequence

from raysfda.errors import InputError
from raysfda.models.backbones import infer_output_width
from raysfda.models.classifier import Classifier, ModelSpec, make_backbone
from raysfda.models.importers.architectures import find_architectures
from raysfda.models.importers.checkpoint_file import get_architecture_defaults, read_weights_file
from raysfda.models.importers.locations import extract_state, find_locations, make_skeleton, select_location
from raysfda.models.importers.settings import ImportSettings, resolve_classes, resolve_image_fields
from raysfda.models.state_dicts import StateDict, load_state_dict_strictly
from raysfda.models.template import Template
from raysfda.storage import StoragePath

# From the keys in source_B and source_C to `Classifier`'s.
_BOTTLENECK_KEYS = {
    **{f"bottleneck.{name}": f"bottleneck.0.{name}" for name in ("weight", "bias")},
    **{
        f"bn.{name}": f"bottleneck.1.{name}"
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
    },
}
_CLASSIFIER_KEYS = {
    "fc.parametrizations.weight.original0": "classifier.weight_g",
    "fc.parametrizations.weight.original1": "classifier.weight_v",
    **{f"fc.{name}": f"classifier.{name}" for name in ("weight_g", "weight_v", "bias")},
}
_REMEDY = (
    "Check --backbone. Of the three files, one must have the keys bottleneck.* and bn.*, one the keys fc.*, and one "
    "the backbone's keys."
)


def import_shot_files(files: Sequence[StoragePath], settings: ImportSettings) -> tuple[Classifier, Template]:
    """Import the three files in any order: their keys identify them."""
    if not settings.backbone or ":" in settings.backbone.removeprefix("torchvision:"):
        raise InputError("SHOT's three files need a timm or torchvision name, as in --backbone resnet50.")
    if len({file.name for file in files}) < len(files):
        raise InputError("SHOT's three files must have different names.")
    architecture = find_architectures(settings.backbone, settings.image_size, settings.backbone_args)[0]
    backbone = make_backbone(architecture.name, **architecture.args)
    model_keys = {key: f"backbone.{key}" for key in backbone.state_dict()} | _BOTTLENECK_KEYS | _CLASSIFIER_KEYS
    state: StateDict = {}
    template = Template(True, {})
    for file in files:
        checkpoint = read_weights_file(file, settings.trust_code)
        locations = find_locations(checkpoint.content, model_keys)
        selected = select_location(checkpoint.content, locations, settings.weights_key)
        file_state = extract_state(selected, locations, settings.ignore_keys)
        state |= {model_keys.get(key, key): tensor for key, tensor in file_state.items()}
        template.formats[file.name] = checkpoint.format
        template.files[file.name] = make_skeleton(checkpoint.content, locations, model_keys)
    if not {"bottleneck.0.bias", "classifier.bias"} <= state.keys():
        raise InputError(f"The files have no bottleneck or no classifier. {_REMEDY}")
    image_fields = resolve_image_fields(settings, get_architecture_defaults(backbone) | {"resize_mode": "squash"}, 3)
    preprocessing = image_fields["preprocessing"]
    input_size = preprocessing.get("input_size") or preprocessing["image_size"]
    spec = ModelSpec(
        backbone=architecture.name,
        classes=resolve_classes(settings, None, len(state["classifier.bias"])),
        width=infer_output_width(backbone, architecture.name, input_size),
        bottleneck=len(state["bottleneck.0.bias"]),
        backbone_args=architecture.args,
        **image_fields,
    )
    model = Classifier(spec, backbone)
    load_state_dict_strictly(model, state, architecture.name, _REMEDY)
    return model.eval(), template
