"""A convnet on scikit-learn's digits that learns well, and then goes NaN.

Run it with `whynan run examples/digits_convnet.py`.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


def train_step(model, optimizer, images, labels):
    logits = model(images)
    onehot = F.one_hot(labels, 10).float()
    probs = torch.softmax(logits, dim=1)
    loss = -(onehot * torch.log(probs)).sum(1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def main():
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, padding=1, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(10_000):
        batch = torch.randint(len(images), (64,))
        loss = train_step(model, optimizer, images[batch], labels[batch])
        if step % 100 == 0:
            with torch.no_grad():
                accuracy = (model(images).argmax(1) == labels).float().mean().item()
            print(f"step {step:4}  loss {loss:.4f}  accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
