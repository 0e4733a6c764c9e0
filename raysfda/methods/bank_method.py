"""The base class of methods that use a memory bank."""

from typing import Any

from torch import Tensor

from raysfda.methods.bank import MemoryBank
from raysfda.methods.base import Context, Method
from raysfda.models.classifier import Classifier
from raysfda.models.predictions import Predictions


class BankMethod(Method):
    def __init__(self, model: Classifier, config: Any, context: Context) -> None:
        super().__init__(model, config, context)
        self.bank = MemoryBank()

    def start_epoch(self, predictions: Predictions) -> None:
        self.bank.replace_all_rows(predictions)

    def predict_and_update_bank(self, images: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and probabilities of `images`.

        Args:
            images: (B, H, W, 3) views.
            indices: The bank rows to overwrite with the outputs of the first `len(indices)` images.
        """
        features = self.model.embed(images)
        probs = self.model.classifier(features).softmax(1)
        self.bank.update_rows(indices, features[: len(indices)], probs[: len(indices)])
        return features, probs
