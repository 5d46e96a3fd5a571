"""A Flax classifier takes the log of a softmax, and fails once it is confident.

whynan run examples/jax_flax_classifier.py
whynan run --on-nan skip examples/jax_flax_classifier.py
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

rng = np.random.default_rng(0)
centres = 4 * rng.normal(size=(4, 16))
model = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(4)])


@partial(jax.jit, donate_argnums=0)
def train_step(state, points, labels):
    def cross_entropy(params):
        logits = model.apply(params, points)
        probs = nn.softmax(logits)
        return -jnp.mean(jnp.sum(nn.one_hot(labels, 4) * jnp.log(probs), axis=-1))

    loss, grads = jax.value_and_grad(cross_entropy)(state.params)
    return state.apply_gradients(grads=grads), loss


params = model.init(jax.random.key(0), centres)
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.05))
for step in range(60):
    labels = rng.integers(0, 4, 32)
    state, loss = train_step(state, centres[labels] + rng.normal(size=(32, 16)), labels)
    if step % 10 == 0:
        print(f"step {step}: loss {loss:.4f}")
