"""The whole round in three trainers: watch, follow the advice, save a baseline, and catch a wait that comes back.

The network's `mode` is "plain" as first written, "advised" after following the report, or "planted".
"""

import contextlib
import functools
import tempfile
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from torch.utils.data import DataLoader
from toy import Points

import tensorbridge as bridge


class Network(torch.nn.Module):
    """It logs its loss and its largest positive prediction."""

    def __init__(self, mode, log):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
        self.mode, self.log = mode, log

    def forward(self, x, labels):
        prediction = self.layers(x).float()
        loss = torch.nn.functional.mse_loss(prediction, labels)
        if self.mode == "plain":
            largest = prediction[prediction > 0].max() if (prediction > 0).any() else prediction.new_zeros(())
            self.log((loss.item(), largest.item()))
        else:
            self.log((loss, torch.where(prediction > 0, prediction, 0).max()))
        return {"loss": loss, "logits": prediction}


class Module(lightning.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch):
        loss = self.network(**batch)["loss"]
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def in_lightning(network, folder):
    # Early stopping compares the loss on the host, inside `fit`.
    planted = [lightning.pytorch.callbacks.EarlyStopping("loss", check_on_train_epoch_end=True)]
    trainer = lightning.Trainer(
        max_epochs=2,
        accelerator="cpu",
        logger=lightning.pytorch.loggers.CSVLogger(folder),
        log_every_n_steps=2,
        callbacks=planted if network.mode == "planted" else [],
        default_root_dir=folder,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(network), DataLoader(Points(), 4, shuffle=True))


def in_transformers(network, folder):
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        logging_steps=4,
        save_strategy="no",
        logging_nan_inf_filter=network.mode == "planted",  # it tests each step's loss on the host, inside `train`
        accelerator_config={"non_blocking": network.mode != "plain"},
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    transformers.Trainer(network, arguments, train_dataset=Points()).train()


def in_a_loop(network, folder, device="cpu"):
    """With mixed precision and checkpoints. Plain SGD rounds alike whether it is fused or not."""
    is_advised = network.mode != "plain"
    optimizer = torch.optim.SGD(network.parameters(), 2**-6, fused=is_advised or None)
    scaler = torch.amp.GradScaler(device)
    with bridge.deferred(torch.save, to="torch") if is_advised else contextlib.nullcontext(torch.save) as save:
        for epoch in range(2):
            for batch in DataLoader(Points(), 4, shuffle=True):
                batch = {name: x.to(device, non_blocking=is_advised) for name, x in batch.items()}
                with torch.autocast(device, torch.float16):
                    loss = network(**batch)["loss"]
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                if network.mode == "planted":
                    bridge.fetch(loss).result()
            save({"model": network.state_dict(), "epoch": epoch}, folder / f"{epoch}.pt")
    return [torch.load(folder / f"{epoch}.pt") for epoch in range(2)]


def run(program, mode, around):
    """All that the program computes, and what the block `around` gave."""
    logged = []
    logging = contextlib.nullcontext(logged.append) if mode == "plain" else bridge.deferred(logged.append)
    with tempfile.TemporaryDirectory() as folder, around as entered, logging as log:
        network = Network(mode, log)
        checkpoints = program(network, Path(folder))
    return {"logged": logged, "weights": network.state_dict(), "checkpoints": checkpoints}, entered


@pytest.mark.parametrize(
    ("program", "advice", "planted"),
    [
        (in_lightning, [], "early_stopping.py"),
        (in_transformers, ["non_blocking option"], "torch.isnan"),
        (in_a_loop, ["fused=True", "deferred(torch.save", "non_blocking=True"], r"fetch\(loss\)"),
    ],
)
def test_from_the_first_report_to_the_gate(program, advice, planted, tmp_path):
    train = functools.partial(run, program)
    expected, _ = train("plain", contextlib.nullcontext())
    assert len(expected["logged"]) == 12
    for predict in (False, True):
        found, watching = train("plain", bridge.watch(predict=predict))
        bridge.testing.assert_equal(found, expected)
    fixes = " ".join(site.fix for site in watching.report().sites)
    assert [words for words in ["deferred(f)", "where(mask", "where or cond", *advice] if words not in fixes] == []

    found, watching = train("advised", bridge.watch(predict=True))
    bridge.testing.assert_equal(found, expected)
    left = [site for site in watching.report().sites if site.implicit]
    assert all(site.via and site.library_source for site in left), watching.report()
    assert program is not in_transformers or "to" not in [site.op for site in left]
    assert bool(left) == (program is not in_a_loop)

    watching.report().save_baseline(known := tmp_path / "known.json")
    train("advised", bridge.testing.no_sync(predict=True, baseline=known))
    with pytest.raises(AssertionError, match=f"(?s)no new implicit sync.*{planted}"):
        train("planted", bridge.testing.no_sync(predict=True, baseline=known))
