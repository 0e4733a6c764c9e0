"""The plain PyTorch baseline of CoNMix, which shares only the losses with raysfda.

It uses PIL in a DataLoader, fp32, and separate passes for pseudo labels and evaluation.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T

from raysfda.methods.conmix import ConmixSettings
from raysfda.methods.losses import compute_consistency_loss, compute_nuclear_norm_loss
from raysfda.methods.pseudo_labels import assign_centroid_labels, refine_pseudo_labels
from raysfda.models.backbones import get_frozen_parts
from raysfda.models.classifier import Classifier, ModelSpec
from raysfda.models.predictions import Predictions


class MultiViewDataset(Dataset):
    """Each item is an image's index, followed by one view for each transform."""

    def __init__(self, files: Sequence[Path], transforms: Sequence[T.Compose]) -> None:
        self.files = files
        self.transforms = transforms

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple:
        image = Image.open(self.files[index]).convert("RGB")
        return index, *(transform(image) for transform in self.transforms)


def _create_loaders(
    spec: ModelSpec,
    files: Sequence[Path],
    batch_size: int,
    loader_workers: int,
) -> tuple[DataLoader, DataLoader]:
    """Return a shuffled loader of weak and strong views, and an ordered loader of center crops."""
    resize = T.Resize([spec.preprocessing["resize"]] * 2)
    normalize = [T.ToTensor(), T.Normalize(spec.mean, spec.std)]
    augment = [resize, T.RandomCrop(spec.image_size), T.RandomHorizontalFlip()]
    weak = T.Compose([*augment, *normalize])
    strong = T.Compose([*augment, T.RandAugment(), *normalize])
    center = T.Compose([resize, T.CenterCrop(spec.image_size), *normalize])
    create_loader = partial(
        DataLoader,
        batch_size=batch_size,
        num_workers=loader_workers,
        # The default start method would import torch again in each worker of each pass.
        multiprocessing_context="fork" if loader_workers else None,
    )
    train_loader = create_loader(MultiViewDataset(files, [weak, strong]), shuffle=True)
    eval_loader = create_loader(MultiViewDataset(files, [center]))
    return train_loader, eval_loader


def train_plain_conmix(
    model: Classifier,
    files: Sequence[Path],
    config: ConmixSettings,
    frozen_stages: int,
    loader_workers: int,
) -> Iterator[Predictions]:
    """Train `model` in place, and yield its predictions after each epoch.

    Args:
        model: The source model.
        files: The target images.
        config: CoNMix's hyperparameters.
        frozen_stages: The number of backbone stages to freeze.
        loader_workers: The DataLoader's `num_workers`.
    """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train_loader, eval_loader = _create_loaders(model.spec, files, config.batch_size, loader_workers)

    model.to(device)
    frozen_modules, frozen_parameters = get_frozen_parts(model, frozen_stages)
    for parameter in frozen_parameters:
        parameter.requires_grad_(False)
    optimizer = torch.optim.SGD(
        [
            {"params": model.backbone.parameters(), "lr": config.lr * config.backbone_lr_ratio},
            {"params": model.bottleneck.parameters(), "lr": config.lr},
            {"params": model.classifier.parameters(), "lr": config.lr},
        ],
        momentum=0.9,
        weight_decay=config.weight_decay,
        nesterov=True,
    )
    step_count = config.epochs * len(train_loader)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: (1 + 10 * step / step_count) ** -0.75,
    )

    def embed(images: torch.Tensor) -> torch.Tensor:
        return model.bottleneck(model.backbone(images.to(device)))

    @torch.no_grad()
    def predict_target() -> Predictions:
        model.eval()
        features = torch.cat([embed(images) for _, images in eval_loader])
        return Predictions(model.classifier(features).softmax(1), features)

    previous_state = None
    for _ in range(config.epochs):
        predictions = predict_target()
        clusters = assign_centroid_labels(predictions)
        mean_probs = predictions.probs.mean(0)
        if previous_state:
            labels = refine_pseudo_labels(clusters, *previous_state, config.alpha)
        else:
            labels = F.one_hot(clusters, len(mean_probs)).float()
        previous_state = (clusters, labels)
        model.train()
        for module in frozen_modules:
            module.eval()
        for indices, *views in train_loader:
            logits = model.classifier(embed(torch.cat(views)))
            probs = logits.softmax(1)
            weak_logits, strong_logits = logits.chunk(2)
            weak_probs = probs[: len(indices)]
            loss = (
                config.lambda1 * compute_nuclear_norm_loss(probs)
                + config.lambda2 * F.cross_entropy(weak_logits, labels[indices])
                + config.lambda3 * compute_consistency_loss(strong_logits, weak_probs, mean_probs)
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
        yield predict_target()
