"""AaD, attracting and dispersing (Yang, Wang, Wang, Jui and van de Weijer, NeurIPS 2022)."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from raysfda.methods.bank_method import BankMethod
from raysfda.methods.base import Batch, Losses, LrSchedule, Objective, TrainSettings
from raysfda.methods.losses import compute_attraction_loss, compute_dispersion_loss


class AadSettings(TrainSettings):
    epochs: PositiveInt = 50
    """Number of epochs."""
    weight_decay: NonNegativeFloat = 5e-4
    """Weight decay of SGD."""
    lr: PositiveFloat = 1e-3
    """Initial learning rate."""
    lr_schedule: LrSchedule = "constant"
    """Learning-rate schedule: inverse, cosine or constant."""
    neighbours: PositiveInt = 3
    """K, the number of neighbors of each image."""
    beta: NonNegativeFloat = 1.0
    """β in the weight of the dispersion loss, (1 + 10t)^-β."""


class Aad(BankMethod):
    Config = AadSettings
    replayable = True

    def objectives(self) -> list[Objective]:
        return [Objective(self.compute_losses, self.network)]

    def compute_losses(self, batch: Batch) -> Losses:
        _, probs = self.predict_and_update_bank(self.weak(batch), batch.rows)
        neighbor_indices = self.bank.find_neighbors(batch.rows, self.config.neighbours)
        dispersion_weight = (1 + 10 * batch.progress) ** -self.config.beta
        return {
            "attraction": compute_attraction_loss(probs, self.bank.scores[neighbor_indices]),
            "dispersion": dispersion_weight * compute_dispersion_loss(probs),
        }
