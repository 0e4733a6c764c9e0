"""NRC (Yang, Wang, van de Weijer, Herranz and Jui, NeurIPS 2021)."""

from pydantic import PositiveFloat, PositiveInt

from raysfda.methods.bank_method import BankMethod
from raysfda.methods.base import Batch, Losses, Objective, TrainSettings
from raysfda.methods.losses import diversity


class NrcSettings(TrainSettings):
    epochs: PositiveInt = 50
    """Number of epochs."""
    lr: PositiveFloat = 1e-3
    """Initial learning rate."""
    neighbours: PositiveInt = 3
    """K, the number of neighbors of each image."""
    expanded: PositiveInt = 2
    """M, the number of neighbors of each neighbor."""


class Nrc(BankMethod):
    Config = NrcSettings
    replayable = True

    def objectives(self) -> list[Objective]:
        return [Objective(self.compute_losses, self.network)]

    def compute_losses(self, batch: Batch) -> Losses:
        _, probs = self.predict_and_update_bank(self.weak(batch), batch.rows)
        attraction_loss = self.bank.compute_nrc_loss(probs, batch.rows, self.config.neighbours, self.config.expanded)
        return {"attraction": attraction_loss, "diversity": diversity(probs)}
