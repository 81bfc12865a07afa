"""Fits a Lightning autoencoder that holds a lock and an open file, saves it whole, and logs it to MLflow."""

import os
import tempfile
import threading
from pathlib import Path
from typing import TextIO

# This example keeps its runs in a local folder, and sends nothing anywhere.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_ALLOW_FILE_STORE="true")

import lightning
import mlflow.pytorch
import torch
from torch import nn
from torch.utils.data import DataLoader

import kiln


class Autoencoder(lightning.LightningModule):
    def __init__(self, journal: TextIO) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3))
        self.decoder = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 16))
        self.lock, self.journal = threading.Lock(), journal

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.decoder(self.encoder(x))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = nn.functional.mse_loss(self(batch), batch)
        with self.lock:
            print(loss.item(), file=self.journal)
        return loss

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("validation_loss", nn.functional.mse_loss(self(batch), batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(folder: Path) -> None:
    torch.manual_seed(0)
    data = torch.randn(64, 3) @ torch.randn(3, 16)
    trainer = lightning.Trainer(max_epochs=3, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    with open(folder / "journal.txt", "w") as journal:
        model = kiln.compile(Autoencoder(journal))
        trainer.fit(model, DataLoader(data, batch_size=16), DataLoader(data, batch_size=16))

        # Each of these warns that the lock and the file are left out.
        torch.save(trainer.model, folder / "autoencoder.pt")
        mlflow.set_tracking_uri((folder / "mlruns").as_uri())
        with mlflow.start_run():
            logged = mlflow.pytorch.log_model(
                model, name="autoencoder", serialization_format="pickle", pip_requirements=["torch-kiln", "lightning"]
            )

    copies = {
        "torch.load": torch.load(folder / "autoencoder.pt", weights_only=False),
        "MLflow": mlflow.pytorch.load_model(logged.model_uri),
    }
    for source, copy in copies.items():
        with torch.no_grad():
            torch.testing.assert_close(copy.eval()(data), kiln.original(model)(data))
        print(f"from {source}: agrees with eager; compiled calls: {kiln.explain(copy).compiled_calls}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
