import lightning
import pytest
import torch
from compare import (
    assert_transparent,
    hides,
    opens_the_loader_for_a_probe,
    reads_past_the_end,
    saves_the_threads_position,
)
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from toy import Points, Regressor

import tensorbridge as bridge

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Regressor()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def validation_step(self, batch):
        self.net(**batch)

    def predict_step(self, batch):
        return 0

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(wrap, folder, loader):
    model, trainer = Model(), lightning.Trainer(max_epochs=3, val_check_interval=4, enable_checkpointing=False, **QUIET)
    trainer.fit(model, wrap(loader()), wrap(DataLoader(Points(), 4)))
    return model.net.outcome()


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_a_distributed_sampler_gets_each_epoch(workers):
    def loader():
        return DataLoader(Points(), 2, sampler=DistributedSampler(Points(), num_replicas=2, rank=1), **workers)

    assert_transparent(fit, "torch", [hides("sampler", "batch_sampler")], loader=loader)


def test_shuffling_by_the_global_generator():
    assert_transparent(fit, "torch", [opens_the_loader_for_a_probe], loader=lambda: DataLoader(Points(), 4, True))


def test_lightning_seeds_the_workers(monkeypatch):
    def add_noise(samples):
        return torch.utils.data.default_collate([{**each, "x": each["x"] + torch.rand(4)} for each in samples])

    def loader():
        return DataLoader(Points(), 4, num_workers=2, collate_fn=add_noise)

    monkeypatch.setenv("PL_SEED_WORKERS", "1")  # as `seed_everything(workers=True)` does
    assert_transparent(fit, "torch", [hides("worker_init_fn")], loader=loader)


def test_shuffling_by_the_loaders_generator():
    def loader():
        return DataLoader(Points(), 2, shuffle=True, generator=torch.Generator().manual_seed(1))

    assert_transparent(fit, "torch", [reads_past_the_end], loader=loader)


def stop_and_resume(wrap, folder, workers):
    def train(steps, checkpoint=None):
        model, saver = Model(), ModelCheckpoint(folder, "{step}", every_n_train_steps=8, save_top_k=-1)
        loader = wrap(StatefulDataLoader(Points(), 4, shuffle=True, num_workers=workers))
        lightning.Trainer(max_steps=steps, callbacks=[saver], **QUIET).fit(model, loader, ckpt_path=checkpoint)
        return model.net.outcome()

    return train(9), train(15, folder / "step=8.ckpt")


@pytest.mark.parametrize("workers", [0, 2])
def test_resuming_in_the_middle_of_an_epoch(workers):
    assert_transparent(stop_and_resume, "torch", [saves_the_threads_position], workers=workers)


def test_a_loader_that_lightning_would_have_split_among_processes_is_told_of(recwarn):
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        list(bridge.prefetch(DataLoader(Points(), 4, sampler=DistributedSampler(Points())), "torch"))
        assert not [each for each in recwarn if each.category is RuntimeWarning]
        with pytest.warns(RuntimeWarning, match="Give it a DistributedSampler"):
            list(bridge.prefetch(DataLoader(Points(), 4, shuffle=True), "torch"))
    finally:
        torch.distributed.destroy_process_group()


def trainer_with(**options):
    return lightning.Trainer(max_epochs=2, enable_checkpointing=False, **QUIET, **options)


def test_a_combined_loader_is_refused_and_its_remedy_works():
    class Both(Model):
        def training_step(self, batch):
            return self.net(**batch["a"])["loss"] + self.net(**batch["b"])["loss"]

    def loaders(wrap):
        return {name: wrap(DataLoader(Points(), 4, sampler=DistributedSampler(Points(), 1, 0))) for name in "ab"}

    def program(wrap, folder):
        trainer_with().fit(model := Both(), CombinedLoader(loaders(wrap)))
        return model.net.outcome()

    with pytest.raises(bridge.BridgeError, match="Prefetch each loader"):
        trainer_with().fit(Both(), bridge.prefetch(CombinedLoader(loaders(lambda x: x)), "torch"))
    assert_transparent(program, "torch", [hides("sampler", "batch_sampler")])


def test_overfitting_needs_a_loader_that_does_not_shuffle():
    with pytest.raises(bridge.InvalidArgumentError, match="shuffle=False"):
        trainer_with(overfit_batches=1).fit(Model(), bridge.prefetch(DataLoader(Points(), 4, shuffle=True), "torch"))
    (trainer := trainer_with(overfit_batches=1)).fit(Model(), bridge.prefetch(DataLoader(Points(), 4), "torch"))
    assert trainer.global_step == 2


def test_a_prediction_writer_is_told_that_it_gets_no_indices():
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, *arguments):
            pass

    with pytest.warns(RuntimeWarning, match="batch_indices are empty"):
        trainer_with(callbacks=[Writer()]).predict(Model(), bridge.prefetch(DataLoader(Points(), 4), "torch"))
