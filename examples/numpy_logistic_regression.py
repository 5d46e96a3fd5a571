"""Logistic regression in plain NumPy, whose cost turns NaN once the model is sure of itself.

whynan run examples/numpy_logistic_regression.py
"""

import numpy as np


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def cost(p, y):
    return -np.mean(y * np.log(p) + (1 - y) * np.log(1 - p))


rng = np.random.default_rng(0)
x = rng.normal(scale=3, size=(200, 2))
y = (x[:, 0] > x[:, 1]).astype(float)

w = np.zeros(2)
for step in range(501):
    p = sigmoid(x @ w)
    w -= x.T @ (p - y) / len(y)
    if step % 100 == 0:
        print(f"step {step} cost {cost(p, y):.4f}")
