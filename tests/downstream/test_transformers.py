import pytest
import transformers
from compare import assert_transparent, hides, hides_its_class, rounds_values, run
from toy import Points, Regressor

import tensorbridge as bridge


def trainer_for(wrap, folder, rewraps=True, **options):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return wrap(super().get_train_dataloader())

        def get_eval_dataloader(self, eval_dataset=None):
            return wrap(super().get_eval_dataloader(eval_dataset))

        def get_resumed_dataloader(self, dataloader, num_batches):
            resumed = super().get_resumed_dataloader(dataloader, num_batches)
            return wrap(resumed) if rewraps else resumed

    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=3,
        per_device_train_batch_size=3,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        save_steps=5,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    return Trainer(Regressor(), arguments, train_dataset=Points(), eval_dataset=Points(), compute_metrics=metrics)


def metrics(prediction):
    return {"rows": len(prediction.predictions), "sum": float(prediction.predictions.sum())}


def train_and_evaluate(wrap, folder, workers):
    trainer = trainer_for(wrap, folder, dataloader_num_workers=workers, dataloader_persistent_workers=workers > 0)
    trainer.train()
    scores = trainer.evaluate()
    return trainer.model.outcome(), [scores[f"eval_{name}"] for name in ("loss", "rows", "sum")]


@pytest.mark.parametrize("workers", [0, 2])
def test_training_and_evaluation(workers):
    assert_transparent(train_and_evaluate, "torch", [rounds_values], workers=workers)


def stop_and_resume(wrap, folder, rewraps):
    trainer_for(wrap, folder).train()
    resumed = trainer_for(wrap, folder, rewraps)
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-5"))  # one step into the second epoch
    return resumed.model.outcome()


@pytest.mark.filterwarnings("ignore:skip_first_batches builds")
@pytest.mark.parametrize("rewraps", [True, False])
def test_resuming_in_the_middle_of_an_epoch(rewraps):
    faults = [hides_its_class, *[hides("set_epoch")] * rewraps]
    assert_transparent(stop_and_resume, "torch", faults, rewraps=rewraps)


@pytest.mark.filterwarnings("error:skip_first_batches builds")
def test_the_remedy_ends_the_warning():
    run(lambda wrap, folder: stop_and_resume(wrap, folder, True), lambda x: bridge.prefetch(x, "torch"))


def test_an_epoch_that_is_resumed_without_us_is_told_of():
    with pytest.warns(RuntimeWarning, match="get_resumed_dataloader"):
        run(lambda wrap, folder: stop_and_resume(wrap, folder, False), lambda x: bridge.prefetch(x, "torch"))
