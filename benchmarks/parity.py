"""Compares CoNMix's accuracy in raysfda's loop and in the plain PyTorch loop, over seeds.

Both adapt on a sample of the target with the same settings. The last epoch is evaluated on the
whole target.
"""

import argparse
import json
import os
import tempfile
from collections import deque
from pathlib import Path

import pandas as pd
import torch

from benchmarks.common import print_header, print_row, sample_images, write_domain
from benchmarks.plain import train_plain_conmix
from raysfda import api
from raysfda.commands.predict import evaluate
from raysfda.data.domains import read_domain
from raysfda.data.store import ImageStore, hash_contents, ingest_images
from raysfda.methods.base import Context
from raysfda.methods.conmix import Conmix, ConmixSettings
from raysfda.models.directory import get_preprocessing
from raysfda.training.device import Device
from raysfda.training.loop import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a source model directory")
    parser.add_argument("target", type=Path, help="a directory of class directories")
    parser.add_argument("--settings", type=json.loads, default={}, help="CoNMix settings as JSON")
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--frozen-stages", type=int, default=2)
    options = parser.parse_args()
    config = ConmixSettings(epochs=options.epochs, min_steps=0, **options.settings)
    files = sample_images(options.target, options.images)
    target = read_domain(options.target)
    rows = []
    print_header(["seed", "plain", "raysfda", "raysfda − plain"])
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["RAYSFDA_CACHE"] = f"{temporary_directory}/cache"
        sample = read_domain(write_domain(Path(temporary_directory, "sample.csv"), files))
        preprocessing = get_preprocessing(api.load_model(options.model).spec)
        store = ImageStore(ingest_images(hash_contents(sample), preprocessing).key)
        for seed in range(options.seeds):
            plain_model = api.load_model(options.model)
            raysfda_model = api.load_model(options.model)
            torch.manual_seed(seed)
            plain_epochs = train_plain_conmix(
                plain_model,
                files,
                config,
                options.frozen_stages,
                loader_workers=0,
            )
            deque(plain_epochs, maxlen=0)
            method = Conmix(raysfda_model, config, Context(len(store), seed))
            deque(Trainer(method, store, Device.detect(), options.frozen_stages).fit(), maxlen=0)
            plain_accuracy = evaluate(plain_model, [target])[target.name]["accuracy"]
            raysfda_accuracy = evaluate(raysfda_model, [target])[target.name]["accuracy"]
            rows.append([plain_accuracy, raysfda_accuracy, raysfda_accuracy - plain_accuracy])
            print_row(seed, *rows[-1])
    for statistic, values in pd.DataFrame(rows).agg(["mean", "std", "sem"]).iterrows():
        print_row(statistic, *values)


if __name__ == "__main__":
    main()
