"""Classifiers saved as their owners save them, each with the loader that its owner would use."""

import argparse
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
import torchvision
from tiny import CLASSES
from torch import nn
from torchvision import transforms

IMAGE_SIZE = 32
MEAN = [0.4, 0.5, 0.6]
STD = [0.3, 0.2, 0.25]
FILE_OPTIONS = {"classes": CLASSES, "image_size": IMAGE_SIZE, "mean": MEAN, "std": STD}
TRANSFORMERS_CONFIGS = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]},
    "convnext": {"hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1], "layer_scale_init_value": 1.0},
    "swin": {"embed_dim": 8, "depths": [2, 1, 1, 1], "num_heads": [1, 1, 1, 1], "patch_size": 2, "window_size": 2},
    "vit": {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 16},
}


@dataclass(frozen=True)
class SavedModel:
    """
    Args:
        source: The first argument of `api.import_model`.
        load: Loads a path of the same form strictly, and returns a function from a Pillow image to logits.
        options: The other arguments of `api.import_model`.
    """

    source: Path
    load: Callable
    options: dict = field(default_factory=dict)


@torch.no_grad()
def calibrate(network, channel_count=3, image_size=IMAGE_SIZE):
    """Fit the BatchNorm statistics, so that the logits of the untrained `network` depend on its input."""
    network.eval()
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.momentum = 1.0
            module.train()
    coarse = torch.randn(32, channel_count, 6, 6)
    network(nn.functional.interpolate(coarse, size=image_size, mode="bilinear"))
    return network.eval()


def create_resnet(class_count=3, channel_count=3):
    return calibrate(timm.create_model("test_resnet", num_classes=class_count, in_chans=channel_count), channel_count)


def create_shufflenet(head):
    network = torchvision.models.shufflenet_v2_x0_5()
    network.fc = head
    return calibrate(network)


def create_custom_network(width=8):
    """A user's own architecture."""
    channel_counts = [3, width, width, width, width]
    blocks = [nn.Sequential(nn.Conv2d(count, width, 3, 2, 1), nn.ReLU()) for count in channel_counts[:-1]]
    pooling = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(OrderedDict(features=nn.Sequential(*blocks), pool=pooling, output=nn.Linear(width, 3, False)))


def add_prefix(state, prefix):
    return {prefix + key: tensor for key, tensor in state.items()}


def make_transform(*steps, mean=MEAN, std=STD):
    steps = steps or (transforms.Resize(37), transforms.CenterCrop(IMAGE_SIZE))
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(mean, std)])


def make_classify(network, transform=None):
    return lambda image: network((transform or make_transform())(image)[None])


def save_state_dict(directory, network, options, transform=None):
    def load(path):
        network.load_state_dict(torch.load(path))
        return make_classify(network.eval(), transform)

    torch.save(network.state_dict(), directory / "weights.pt")
    return SavedModel(directory / "weights.pt", load, FILE_OPTIONS | options)


def create_transformers_model(model_type, processor_name, **processor_options):
    import transformers

    settings = {"image_size": IMAGE_SIZE, "patch_size": 4, "initializer_range": 0.2} | TRANSFORMERS_CONFIGS[model_type]
    config = transformers.AutoConfig.for_model(model_type, id2label=dict(enumerate(CLASSES)), **settings)
    network = calibrate(transformers.AutoModelForImageClassification.from_config(config))
    return network, getattr(transformers, processor_name)(image_mean=MEAN, image_std=STD, **processor_options)


def load_transformers(directory, processor_directory=None):
    import transformers

    network, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
        directory, use_kernels=False, output_loading_info=True
    )
    assert not any(loading_info.values())
    # The torchvision backend rounds a few pixels differently when it resizes.
    processor = transformers.AutoImageProcessor.from_pretrained(processor_directory or directory, backend="pil")
    return lambda image: network(**processor(image, return_tensors="pt")).logits


def save_transformers(directory, model_type):
    if model_type in ("resnet", "convnext"):  # The crop's offset in a 48x40 image is 5.5, which transformers floors.
        processor = {"processor_name": "ConvNextImageProcessor", "size": {"shortest_edge": IMAGE_SIZE}}
    else:
        processor = {"processor_name": "ViTImageProcessor", "size": {"height": IMAGE_SIZE, "width": IMAGE_SIZE}}
    for part in create_transformers_model(model_type, **processor):
        part.save_pretrained(directory / "hub")
    return SavedModel(directory / "hub", load_transformers)


def save_timm_directory(directory, input_size=(3, IMAGE_SIZE, IMAGE_SIZE)):
    def load(path):
        network = timm.create_model(f"local-dir:{path}", pretrained=True).eval()
        return make_classify(network, timm.data.create_transform(**timm.data.resolve_data_config(model=network)))

    data_config = {"input_size": input_size, "crop_pct": 0.9}
    timm.models.save_for_hf(create_resnet(), directory / "hub", {"label_names": CLASSES}, None, True, data_config)
    return SavedModel(directory / "hub", load)


def save_timm_checkpoint(directory):
    """The checkpoint of timm's training script, with EMA weights and its arguments."""

    def load(path):
        network = timm.create_model("test_resnet", num_classes=3, checkpoint_path=str(path)).eval()
        return make_classify(network, timm.data.create_transform(IMAGE_SIZE, mean=MEAN, std=STD, crop_pct=0.8))

    arguments = {"img_size": IMAGE_SIZE, "mean": MEAN, "std": STD, "crop_pct": 0.8, "interpolation": "bilinear"}
    checkpoint = {
        "arch": "resnet",
        "args": argparse.Namespace(model="test_resnet", gp=None, **arguments),
        "state_dict": create_resnet().state_dict(),
        "state_dict_ema": create_resnet().state_dict(),
    }
    torch.save(checkpoint, directory / "model_best.pth.tar")
    return SavedModel(directory / "model_best.pth.tar", load, {"classes": CLASSES})


def save_lightning_checkpoint(directory):
    module = nn.ModuleDict({"net": create_resnet(), "criterion": nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 0.5]))})
    extras = {"pytorch-lightning_version": "2.5.0", "best": np.float64(0.9), "root": Path("data")}

    def load(path):
        checkpoint = torch.load(path, weights_only=False)
        assert checkpoint.items() >= extras.items()
        module.load_state_dict(checkpoint["state_dict"])
        return make_classify(module["net"])

    hyper_parameters = {"image_size": IMAGE_SIZE, "class_names": CLASSES}
    checkpoint = {"state_dict": module.state_dict(), "hyper_parameters": hyper_parameters} | extras
    torch.save(checkpoint, directory / "last.ckpt")
    return SavedModel(directory / "last.ckpt", load, {"backbone": "test_resnet", "mean": MEAN, "std": STD})


def save_legacy_checkpoint(directory):
    """The file format before torch 1.6, of a DataParallel model."""
    module = nn.ModuleDict({"module": create_resnet()})

    def load(path):
        module.load_state_dict(torch.load(path, weights_only=False)["model"])
        return make_classify(module["module"])

    torch.save({"model": module.state_dict()}, directory / "old.pth", _use_new_zipfile_serialization=False)
    return SavedModel(directory / "old.pth", load, FILE_OPTIONS | {"backbone": "test_resnet", "trust_code": True})


def save_safetensors(directory):
    network = calibrate(timm.create_model("test_convnext", num_classes=3))

    def load(path):
        network.load_state_dict(safetensors.torch.load_file(path))
        return make_classify(network)

    safetensors.torch.save_file(network.state_dict(), directory / "weights.safetensors")
    return SavedModel(directory / "weights.safetensors", load, FILE_OPTIONS | {"backbone": "test_convnext"})


def save_dropout_head(directory):
    network = create_shufflenet(nn.Sequential(nn.Dropout(), nn.Linear(1024, 3)))
    return save_state_dict(directory, network, {"backbone": "shufflenet_v2_x0_5"})


def save_mlp_head(directory):
    network = timm.create_model("test_resnet")
    network.fc = nn.Sequential(nn.Linear(96, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(), nn.Linear(16, 3))
    options = {"backbone": "test_resnet", "head": "Linear,BatchNorm1d,GELU,Dropout,Linear"}
    return save_state_dict(directory, calibrate(network), options)


def save_auxiliary_heads(directory):
    network = torchvision.models.googlenet(transform_input=True, init_weights=False)
    network.fc = nn.Linear(1024, 3)
    options = {"backbone": "googlenet", "backbone_args": {"transform_input": True}}
    return save_state_dict(directory, calibrate(network), options)


def save_distilled_deit(directory):
    name = "deit_tiny_distilled_patch16_224"
    args = {"embed_dim": 12, "depth": 4}
    network = timm.create_model(name, num_classes=3, img_size=IMAGE_SIZE, **args)
    nn.init.normal_(network.head_dist.bias)
    return save_state_dict(directory, network, {"backbone": name, "backbone_args": args})


def save_sigmoid_logit(directory):
    return save_state_dict(directory, create_resnet(class_count=1), {"backbone": "test_resnet", "classes": CLASSES[:2]})


def save_grayscale(directory):
    transform = make_transform(transforms.Grayscale(), transforms.Resize((32, 32)), mean=[0.4], std=[0.3])
    options = {"backbone": "test_resnet", "mean": [0.4], "std": [0.3], "resize": 32, "resize_mode": "squash"}
    return save_state_dict(directory, create_resnet(channel_count=1), options, transform)


def save_non_square(directory):
    network = timm.create_model("test_vit", num_classes=3, img_size=(32, 80))
    options = {"backbone": "test_vit", "image_size": "32x80"}
    return save_state_dict(directory, network, options, make_transform(transforms.Resize((32, 80))))


def save_function_network(directory):
    options = {"backbone": "external_models:create_custom_network", "backbone_args": {"width": 12}}
    return save_state_dict(directory, create_custom_network(12), options)


def save_pickled_module(directory):
    def load(path):
        return make_classify(torch.load(path, weights_only=False))

    torch.save(create_resnet(), directory / "module.pt")
    return SavedModel(directory / "module.pt", load, FILE_OPTIONS | {"trust_code": True})


def save_mlflow_pytorch(directory):
    import mlflow

    network = calibrate(create_custom_network())
    example = np.zeros((2, 3, IMAGE_SIZE, IMAGE_SIZE), np.float32)
    mlflow.pytorch.save_model(network, directory / "logged", input_example=example, pip_requirements=["torch"])
    options = {"backbone": "external_models:create_custom_network", "trust_code": True, "image_size": None}
    return SavedModel(
        directory / "logged", lambda path: make_classify(mlflow.pytorch.load_model(str(path))), FILE_OPTIONS | options
    )


def save_mlflow_transformers(directory):
    import mlflow

    def load(path):
        assert "transformers" in mlflow.models.Model.load(path).flavors
        return load_transformers(path / "model", path / "components" / "image_processor")

    network, processor = create_transformers_model("vit", "ViTImageProcessor", size={"height": 32, "width": 32})
    components = {"model": network, "image_processor": processor}
    mlflow.transformers.save_model(
        components, directory / "logged", task="image-classification", pip_requirements=["transformers"]
    )
    return SavedModel(directory / "logged", load)


FORMS = {
    **{f"transformers_{name}": partial(save_transformers, model_type=name) for name in TRANSFORMERS_CONFIGS},
    "timm_directory": save_timm_directory,
    "timm_non_square_crop": partial(save_timm_directory, input_size=(3, 32, 64)),
    "timm_checkpoint": save_timm_checkpoint,
    "lightning": save_lightning_checkpoint,
    "legacy": save_legacy_checkpoint,
    "safetensors": save_safetensors,
    "dropout_head": save_dropout_head,
    "mlp_head": save_mlp_head,
    "auxiliary_heads": save_auxiliary_heads,
    "distilled_deit": save_distilled_deit,
    "sigmoid_logit": save_sigmoid_logit,
    "grayscale": save_grayscale,
    "non_square": save_non_square,
    "function": save_function_network,
    "pickled_module": save_pickled_module,
    "mlflow_pytorch": save_mlflow_pytorch,
    "mlflow_transformers": save_mlflow_transformers,
}
