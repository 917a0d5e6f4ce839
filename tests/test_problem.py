"""Stating a problem: what is accepted, and what each mistake is told."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hjbkit as hk

AXES = [hk.Axis("x", 0, 1, "exit"), hk.Axis("v", -1, 1)]


def build(**changes):
    parts = {
        "states": AXES,
        "controls": hk.Choices([-1, 1]),
        "drift": lambda x, u: (x[1], u),
        "objective": hk.Maximize(exit=1, discount_rate=1),
    }
    return hk.Problem(**parts | changes)


def paying(**payoffs):
    return build(objective=hk.Maximize(discount_rate=1, **payoffs))


MISTAKES = [
    (lambda: hk.Axis("x", 1, 0), "axis 'x' are reversed"),
    (lambda: hk.Axis("x", 0, np.inf), "`high` of axis 'x' must be one finite"),
    (lambda: hk.Axis("x", 0, 1, "reflekt"), "Did you mean 'reflect'"),
    (lambda: hk.Axis("x", 0, 1, ("exit", "periodic")), "Only one end"),
    (lambda: hk.Axis("x", 0, 1, scale="log"), "positive `low`"),
    (lambda: hk.Axis("x", 1, 2, scale="logarithmic"), "'linear', 'log'"),
    (lambda: hk.Choices([]), "non-empty"),
    (lambda: hk.Choices([[1, 2], [3]]), "regular array"),
    (lambda: hk.Choices([0, np.nan]), "finite"),
    (lambda: hk.Maximize(discount=1), "Did you mean 'discount_rate'"),
    (lambda: hk.Maximize(), "discount_rate"),
    (lambda: hk.Maximize(discount_rate=1, gamma=0.5), "one of"),
    (lambda: hk.Maximize(gamma=1.5), r"\(0, 1\]"),
    (lambda: hk.Minimize(discount_rate=-1), "zero or positive"),
    (lambda: build(states=AXES[0]), "list of hk.Axis"),
    (lambda: build(states=[AXES[0], AXES[0]]), "name of its own"),
    (lambda: build(controls=[-1, 1]), "hk.Choices"),
    (lambda: build(objective=lambda x: 0), "hk.Maximize"),
    (lambda: build(drift=lambda x, u: u), r"`drift` must return shape \(2,\).*shape \(\)"),
    (lambda: build(drift=lambda x, u: None), "`drift` must return"),
    (lambda: build(drift=lambda x, u: (x, u)), "`drift` must return"),
    (lambda: build(drift=lambda x, a: (x[1], a)), "parameter 'a'.*u, t, regime, params"),
    (lambda: build(drift=lambda x, u: (x[2], u)), "`drift` reads past the end"),
    (lambda: build(drift=lambda x, u: (1 if x[0] > 0 else 0, u)), "`drift` uses a Python `if`.*jnp.where"),
    (lambda: build(drift=lambda x, u: (math.sin(x[0]), u)), "`drift` passes.*jnp.sin"),
    (lambda: build(drift=lambda x, u: np.array([x[1], u])), "`drift` passes.*jnp.array"),
    (lambda: build(drift=lambda x, params: params["a"] * x), "has no `params`"),
    (lambda: build(drift=lambda x, u: (jnp.sqrt(x[1]), u)), r"`drift` returns NaN at x=[\d.]+, v=-.*u="),
    (lambda: build(target=lambda x: x[0] > 0.5), "`target` returns True or False"),
    (lambda: build(params={"a": "one"}), r"params\['a'\]"),
    (lambda: build(params={"a": np.nan}), r"params\['a'\]` is NaN"),
    (lambda: paying(running=lambda x: x), "`running` must return one number"),
    (lambda: paying(running="1"), "`running`, if it is not a function"),
    (lambda: paying(exit=lambda x, u: u), "`exit` has a parameter 'u'"),
    (lambda: paying(exit=lambda x: jnp.log(x[1])), "`exit` returns NaN"),
    (lambda: build().replace(parameters=1), "Did you mean 'params'"),
    (lambda: hk.solve(hk.gallery.get("fuller")), r"\.problem"),
    (lambda: hk.solve(build(), "grid"), r"hk.Grid\(\)"),
    (lambda: hk.gallery.get("car-on-the-hill"), "Did you mean 'car-on-hill'"),
    (lambda: hk.gallery.get("fuller", dim=3), "no option 'dim'"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_mistake_is_named(mistake, message):
    with pytest.raises(hk.ProblemError, match=message):
        mistake()


def final_state(problem):
    return hk.simulate(problem, 1.0, [0.25, 0.0], duration=0.5).states[0, -1]


@pytest.mark.parametrize(
    "drift",
    [
        lambda x, u: [x[1], u],
        lambda x, u: jnp.array([x[1], u]),
        lambda x, u: (x[1:], u),
        lambda state, *, u, gain=1.0: (state[1], gain * u),
        lambda x, params, u: (x[1], params["gain"] * u),
        jax.jit(lambda x, u: (x[1], u)),
    ],
)
def test_spellings_of_one_drift_agree(drift):
    assert final_state(build(drift=drift, params={"gain": 1})) == pytest.approx([0.375, 0.5])


def test_a_problem_is_a_snapshot_of_its_functions():
    gain = np.array([1.0])

    def drift(x, u):
        return x[1], (gain * u).sum()

    first = build(drift=drift)
    gain[0] = 2
    second = build(drift=drift)
    assert final_state(first)[1] == pytest.approx(0.5)
    assert final_state(second)[1] == pytest.approx(1)


def test_replace_leaves_the_original():
    problem = build(drift=lambda x, u, params: (x[1], params * u), params=1)
    variant = problem.replace(params=0.1 + 1e-12, gamma=0.5)
    assert final_state(variant)[1] == pytest.approx(0.05 + 5e-13, rel=1e-13)
    assert variant.objective.rate == pytest.approx(math.log(2))
    assert (problem.params, problem.objective.rate) == (1, 1)
    with pytest.raises(AttributeError):
        problem.params = 2


def test_a_problem_pickles():
    problem = pickle.loads(pickle.dumps(build(drift=(0.5, 1))))
    assert final_state(problem) == pytest.approx([0.5, 0.5])


def test_jax_is_left_in_single_precision():
    hk.solve(hk.gallery.get("three-peaks").problem, hk.Grid(points=17))
    assert jnp.zeros(1).dtype == jnp.float32
