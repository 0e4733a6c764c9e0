"""A transformers classifier, fine-tuned on one domain, adapted to another, and served again by a plain pipeline.

    python -m benchmarks.transformers_round_trip PACS/photo PACS/cartoon --out runs/round-trip

The target's labels are used only for the printed accuracies.
"""

import argparse
from pathlib import Path

import torch
import transformers
from PIL import Image

from benchmarks.common import print_header, print_row
from raysfda import api

BATCH_SIZE = 32


def list_images(domain: Path) -> list[Path]:
    return sorted(domain.glob("*/*"))


def fine_tune(options: argparse.Namespace, output_directory: Path) -> None:
    """Train the last stage and a new head, with transformers alone."""
    torch.manual_seed(0)
    files = list_images(options.source)
    classes = sorted({file.parent.name for file in files})
    processor = transformers.AutoImageProcessor.from_pretrained(
        options.model, size={"shortest_edge": options.image_size}
    )
    network = transformers.ResNetForImageClassification.from_pretrained(
        options.model, id2label=dict(enumerate(classes)), ignore_mismatched_sizes=True, use_kernels=False
    )
    images = processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt")["pixel_values"]
    labels = torch.tensor([classes.index(file.parent.name) for file in files])
    trained = torch.nn.ModuleList([network.resnet.encoder.stages[-1], network.classifier])
    network.requires_grad_(False)
    optimizer = torch.optim.AdamW(trained.train().requires_grad_().parameters(), lr=3e-4)
    for _ in range(options.source_epochs):
        for indices in torch.randperm(len(files)).split(BATCH_SIZE):
            network(images[indices], labels=labels[indices]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    network.save_pretrained(output_directory)
    processor.save_pretrained(output_directory)


def predict_with_pipeline(directory: Path, files: list[Path]) -> list[dict]:
    pipeline = transformers.pipeline("image-classification", str(directory), model_kwargs={"use_kernels": False})
    return [top[0] for top in pipeline(list(map(str, files)), top_k=1, batch_size=BATCH_SIZE)]


def compute_accuracy(predictions: list[dict], files: list[Path]) -> float:
    return (
        100 * sum(top["label"] == file.parent.name for top, file in zip(predictions, files, strict=True)) / len(files)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a directory for each class")
    parser.add_argument("target", type=Path, help="a directory for each class")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a transformers ResNet")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--source-epochs", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    original = options.out / "fine-tuned"
    adapted = options.out / "adapted"
    if not original.exists():
        fine_tune(options, original)
    settings = {
        "guide.model": "vit_small_patch14_dinov2.lvd142m",
        "model.frozen_stages": 2,
        "adapt.epochs": options.epochs,
        "adapt.min_steps": 0,
        "resources.ray": False,
    }
    result = api.run("guided", source_model=original, target=options.target, out=options.out / "run", set=settings)
    (target,) = result.targets.values()
    api.export(result.path(target.teacher), adapted, format="original")

    files = list_images(options.target)
    before = predict_with_pipeline(original, files)
    after = predict_with_pipeline(adapted, files)
    expected = api.predict(result.path(target.teacher), options.target).set_index("path")
    expected = expected.loc[[file.relative_to(options.target).as_posix() for file in files]]
    agreement = (expected.label == [top["label"] for top in after]).mean()
    difference = (expected.confidence - [top["score"] for top in after]).abs().max()
    print_header(["accuracy before", "accuracy after", "% equal to predict", "largest confidence difference"])
    print_row(compute_accuracy(before, files), compute_accuracy(after, files), 100 * agreement, f"{difference:.1e}")


if __name__ == "__main__":
    main()
