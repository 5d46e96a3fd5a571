"""Fit a spring's stiffness through a simulation. The loss is finite, and its gradient is not.

whynan run examples/jax_scan_springs.py
"""

import jax
import jax.numpy as jnp


def final_position(stiffness):
    def advance(state, _):
        position, velocity = state
        drag = 0.1 * jnp.linalg.norm(velocity) * velocity
        velocity = velocity - 0.1 * (stiffness * position + drag)
        return (position + 0.1 * velocity, velocity), None

    at_rest = jnp.array([1.0, 0.5]), stiffness * jnp.zeros(2)
    return jax.lax.scan(advance, at_rest, length=20)[0][0]


@jax.jit
def fit_step(stiffness):
    loss, gradient = jax.value_and_grad(lambda k: jnp.sum(final_position(k) ** 2))(stiffness)
    return stiffness - 0.1 * gradient, loss


stiffness = jnp.array(1.0)
for _ in range(50):
    stiffness, loss = fit_step(stiffness)
print(f"stiffness {stiffness:.3f}, loss {loss:.5f}")
