import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from compare import assert_transparent, reads_past_the_end
from torch.utils.data import DataLoader
from toy import Points, Regressor, Stream


def train(wrap, folder, loader, resumes=False, **configuration):
    """Accelerate asks the loader, not the loop, whether a batch is the last, to step and to trim what it gathers."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    configuration = DataLoaderConfiguration(**configuration)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4, dataloader_config=configuration)
    model = Regressor()
    model, optimizer, batches = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01), loader())
    batches, gathered = wrap(batches), []
    if resumes:
        accelerator.load_state(folder)
    for epoch in range(3):
        for step, batch in enumerate(batches):
            with accelerator.accumulate(model):
                output = model(**batch)
                accelerator.backward(output["loss"])
                optimizer.step()
                optimizer.zero_grad()
            gathered.append(accelerator.gather_for_metrics(output["logits"]).tolist())
            if (epoch, step) == (1, 1):
                accelerator.save_state(folder)
    return model.outcome(), gathered


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("seedable", [False, True])
def test_accumulating_gradients(workers, seedable):
    def loader():
        return DataLoader(Points(), 4, shuffle=True, num_workers=workers)

    assert_transparent(train, "torch", [reads_past_the_end], loader=loader, use_seedable_sampler=seedable)


@pytest.mark.parametrize("dispatches", [False, True])
def test_a_dataset_with_no_length(dispatches):
    with pytest.warns(RuntimeWarning, match="does not read ahead"):
        assert_transparent(
            train, "torch", [reads_past_the_end], loader=lambda: DataLoader(Stream(), 4), dispatch_batches=dispatches
        )


def test_resuming_from_the_state_that_accelerate_saves():
    def stop_and_resume(wrap, folder):
        options = {"loader": lambda: DataLoader(Points(), 4, shuffle=True), "use_stateful_dataloader": True}
        return train(wrap, folder, **options), train(wrap, folder, resumes=True, **options)

    with pytest.warns(RuntimeWarning, match="does not read ahead"):
        assert_transparent(stop_and_resume, "torch", [reads_past_the_end])
