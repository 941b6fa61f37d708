"""A small regression problem in torch, for the trainers."""

import torch

SIZE = 22  # so that the last batch is short


class Points(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.randn(SIZE, 4, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return {"x": self.x[index], "labels": self.x[index].sum(0, keepdim=True)}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        points = Points()
        return (points[n] for n in range(SIZE))


class Regressor(torch.nn.Module):
    """Its dropout draws from the global generator, so the loader's draws must come at the right moments."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
        self.losses = []

    def forward(self, x, labels):
        prediction = self.layers(x)
        loss = torch.nn.functional.mse_loss(prediction, labels)
        self.losses.append(loss.item())
        return {"loss": loss, "logits": prediction}

    def outcome(self):
        return self.losses, [parameter.tolist() for parameter in self.parameters()]
