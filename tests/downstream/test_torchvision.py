import pytest
import torch
from compare import assert_transparent, rounds_values
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2


def augment(wrap, folder, workers):
    """Random transforms in the loader, and with workers also in the loop."""
    torch.manual_seed(0)
    each = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(8), v2.ColorJitter(0.4), v2.ToDtype(torch.float32, True)])
    images = datasets.FakeData(12, (3, 12, 12), num_classes=3, transform=each)
    loader = wrap(torch.utils.data.DataLoader(images, 4, shuffle=True, num_workers=workers))
    mix = v2.MixUp(num_classes=3) if workers else lambda *batch: batch
    return [[x.tolist() for x in mix(*batch)] for _ in range(2) for batch in loader]


@pytest.mark.parametrize("workers", [0, 2])
def test_classification(workers):
    assert_transparent(augment, "torch", [rounds_values], workers=workers)


def flip(wrap, folder):
    """The transforms go by class: boxes that became a plain tensor would stay where they were."""
    torch.manual_seed(0)
    samples = [
        {
            "image": tv_tensors.Image(torch.rand(3, 8, 8)),
            "boxes": tv_tensors.BoundingBoxes([[n / 3, 1, 5, 4]], format="XYXY", canvas_size=(8, 8)),
            "mask": tv_tensors.Mask(torch.rand(8, 8) > 0.5),
        }
        for n in range(3)
    ]
    transform = v2.Compose([v2.RandomHorizontalFlip(1), v2.Resize(4)])
    loader = wrap(torch.utils.data.DataLoader(samples, batch_size=None))
    return [{name: (type(x), x.tolist()) for name, x in transform(sample).items()} for sample in loader]


def test_detection():
    assert_transparent(flip, "torch", [rounds_values])
