"""The classical Runge-Kutta step, of order 4, with the control held."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from hjbkit.dynamics.events import Arc, along, locate, share_past_event
from hjbkit.model.model import Model
from hjbkit.runtime.arrays import Array, Controls, Reals, States


class Flow(NamedTuple):
    """An arc, with what is known of its inside."""

    arc: Arc
    bulge: States  # four times the way from the chord's middle to the path's
    velocity: States  # at the end
    roughness: States  # a bound on the error of the end
    payoff_bend: Reals  # the second difference of the running payoff, which shows a jump
    payoff_size: Reals

    def share_past_event(self, model: Model, y: States) -> Reals:
        def parabola(share: Reals) -> Arc:
            chord = self.arc.part(y, share)
            return chord._replace(end=chord.end + share * (1 - share) * self.bulge)

        return share_past_event(parabola, along(model))


def annuity(rate: Reals, dt: Reals) -> Reals:
    """What a running payoff of one is worth over `dt`."""
    return jnp.where(rate != 0, -jnp.expm1(-rate * dt) / jnp.where(rate != 0, rate, 1), dt)


def flow(model: Model, y: States, u: Controls, dt: Reals, push: States = 0.0) -> Flow:
    """Of the state, the discount and the discounted reward. `push` is added to the drift."""

    def stage(previous: States, share: Array) -> tuple[States, tuple[States, Reals, Reals]]:
        point = y if share is None else y + share * dt * previous
        now = model if share is None else model.later(share * dt)
        control = now.control(point, u)
        velocity = now.drift(point, control) + push
        return velocity, (velocity, now.running(point, control), now.discount(point, control))

    if model.is_large:  # a loop, which is compiled once
        _, (velocities, payoffs, rates) = jax.lax.scan(stage, 0 * y, jnp.array([0, 0.5, 0.5, 1]))
    else:
        stages = [stage(None, None)]
        for share in (0.5, 0.5, 1.0):
            stages.append(stage(stages[-1][0], share))
        velocities, payoffs, rates = zip(*(found for _, found in stages), strict=True)
    v1, v2, v3, v4 = velocities
    r1, r2, r3, r4 = payoffs

    rate = model.discount_rate
    halfway = even = jnp.exp(-rate * dt / 2)
    if model.traits.varying_discount:
        rate = (rates[0] + 2 * rates[1] + 2 * rates[2] + rates[3]) / 6
        even = jnp.exp(-rate * dt / 2)
        halfway = even * jnp.exp(dt / 8 * (rates[3] - rates[0]))
    # Simpson's weights are normalised, so that a constant reward is integrated exactly over any step.
    mean = (r1 + 2 * halfway * (r2 + r3) + even**2 * r4) / (1 + 4 * even + even**2)
    end = y + dt / 6 * (v1 + 2 * v2 + 2 * v3 + v4)
    arc = Arc(end, dt, jnp.where(dt > 0, annuity(rate, dt) * mean, 0), rate * dt)
    return Flow(arc, dt / 2 * (v1 - v4), v4, dt * jnp.abs(v1 - v2 - v3 + v4), jnp.abs(r1 - r2 - r3 + r4), jnp.abs(r2))


def flow_to_event(
    model: Model, y: States, u: Controls, time: Reals, precision: float, push: States = 0.0
) -> tuple[Arc, Array]:
    """The arc to the first event within `time`, and that event. Lanes with no time stay where they are."""
    return locate(y, lambda share: flow(model, y, u, share * time, push).arc, along(model), 1.0 * (time > 0), precision)
