"""Compares domains in feature space before and after adaptation, by t-SNE and A-distance."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.manifold import TSNE
from torch import Tensor

from raysfda.evaluation.probes import compute_a_distance
from raysfda.models.classifier import Classifier
from raysfda.models.directory import get_preprocessing
from raysfda.report import plots
from raysfda.report.images import decode_center_crops
from raysfda.training.device import Device

MIN_IMAGES = 12


@dataclass(frozen=True)
class Sample:
    """A sample of one domain."""

    files: list[bytes]  # Encoded images.
    labels: np.ndarray  # Class indices, or -1 for an unlabeled image.


@torch.no_grad()
def _embed_files(model: Classifier, files: list[bytes]) -> Tensor:
    device = Device.detect()
    device.prepare_model(model, model)
    preprocessing = get_preprocessing(model.spec)
    batch_size = device.get_inference_batch_size(model.spec.image_size)
    batches = (decode_center_crops(batch, preprocessing) for batch in itertools.batched(files, batch_size))
    return torch.cat([model.embed(device.to_device(batch)) for batch in batches])


def compare_domains(
    models: dict[str, Classifier],
    samples: dict[str, Sample],
) -> dict[str, Any] | None:
    """Return the template context of the feature-space section, or None if it has no data.

    Args:
        models: The models to compare, by panel title.
        samples: Images by domain name. Samples with fewer than MIN_IMAGES images are omitted.
    """
    samples = {name: sample for name, sample in samples.items() if len(sample.files) >= MIN_IMAGES}
    if not samples:
        return None
    files = [file for sample in samples.values() for file in sample.files]
    domain_names = [name for name, sample in samples.items() for _ in sample.files]
    domain_array = np.array(domain_names, dtype=object)
    true_labels = np.concatenate([sample.labels for sample in samples.values()])
    is_labeled = bool((true_labels >= 0).all())

    embeddings = {}
    class_names = {}
    distances: dict[tuple[str, str], list[float]] = {}
    for title, model in models.items():
        features = _embed_files(model, files)
        labels = true_labels if is_labeled else model.classifier(features).argmax(1).tolist()
        class_names[title] = [model.spec.classes[label] for label in labels]
        points = features.cpu().numpy()
        perplexity = min(30, len(points) // 4)
        tsne = TSNE(perplexity=perplexity, max_iter=500, init="random", random_state=0)
        embeddings[title] = tsne.fit_transform(points)
        for pair in itertools.combinations(samples, 2):
            distance = compute_a_distance(*(points[domain_array == name] for name in pair))
            distances.setdefault(pair, []).append(distance)

    domain_plot = None
    if len(samples) > 1:
        domain_plot = plots.plot_embeddings(embeddings, dict.fromkeys(embeddings, domain_names))
    return {
        "models": list(models),
        "sizes": {name: len(sample.files) for name, sample in samples.items()},
        "by_domain": domain_plot,
        "by_class": plots.plot_embeddings(embeddings, class_names),
        "class_kind": "true" if is_labeled else "predicted",
        "distances": distances,
    }
