import jax.numpy as jnp
import numpy as np
import pytest
from conftest import solved

import hjbkit as hk
from hjbkit.papers.munos1999.experiments import generalised_solution


def peaks(*places):
    """The value of `three-peaks` for a controller that knows only some of the three."""
    distances = {
        "left": lambda x: x,
        "middle": lambda x: jnp.maximum(jnp.abs(x - 0.5) - 0.1, 0),
        "right": lambda x: 1 - x,
    }
    return lambda x: 0.5 ** jnp.min(jnp.array([distances[place](x[0]) for place in places]))


def verdict_on(problem, value):
    return hk.verify(hk.Solution.from_function(problem, value))


@pytest.mark.parametrize("name", ["car-on-hill", "fuller", "dividends", "american-put"])
def test_grid_solutions_pass(name):
    verdict = hk.verify(solved(name, 201))
    assert verdict.ok
    assert verdict.gap < (0.04 if name == "car-on-hill" else 0.005)


def test_true_value_passes_and_the_papers_false_one_does_not():
    problem, x = hk.gallery.get("three-peaks").problem, np.linspace(0.01, 0.99, 100)
    assert verdict_on(problem, peaks("left", "middle", "right")).gap < 0.01
    false = hk.Solution.from_function(problem, generalised_solution)
    assert np.abs(false.residual(x)).max() < 1e-12
    verdict = hk.verify(false)
    assert not verdict.ok
    assert verdict.gap > 0.5
    assert 0.3 < verdict.worst[0] < 0.7
    assert "FAILED" in str(verdict)


def test_value_that_its_policy_earns_but_another_beats_is_rejected():
    verdict = verdict_on(hk.gallery.get("three-peaks").problem, peaks("middle"))
    assert verdict.earned_gap < 0.01
    assert verdict.inequality_gap > 0.05
    assert not verdict.ok
    assert min(verdict.worst[0], 1 - verdict.worst[0]) < 0.02


@pytest.mark.parametrize(("root", "offset", "true"), [(1, 0, True), (1, 0.1, False), (-1, 0, False)])
def test_only_the_stable_riccati_root_passes(root, offset, true):
    """The other root is smooth and has no residual at all: it is a bubble."""
    quadratic = (-1 + root * np.sqrt(5)) / 2
    problem = hk.Problem(
        states=[hk.Axis("x", -1, 1)],
        controls=hk.Box(-jnp.inf, jnp.inf),
        drift=lambda x, u: u,
        diffusion=0.3,
        objective=hk.Minimize(running=lambda x, u: x[0] ** 2 + u**2, discount_rate=1),
        params={"quadratic": quadratic, "offset": offset},
    )
    verdict = verdict_on(problem, lambda x, params: params["quadratic"] * (x[0] ** 2 + 0.09) + params["offset"])
    assert verdict.ok == true
    if offset:
        assert verdict.gap == pytest.approx(offset / quadratic, rel=0.05)


def test_spike_does_not_hide_the_gaps_behind_its_range():
    problem = hk.gallery.get("three-peaks").problem
    assert not verdict_on(problem, lambda x: generalised_solution(x) - 60.0 * (x[0] < 5e-4)).ok


def test_false_claim_of_infeasibility_is_rejected():
    verdict = verdict_on(hk.gallery.get("three-peaks").problem, lambda x: jnp.where(x < 0.1, 0.5**x, -jnp.inf))
    assert not verdict.ok
    assert "some plan is feasible" in str(verdict)


def test_probes_pass_through_no_thin_wall_and_are_paid_inside_the_target():
    problem = hk.Problem(
        states=[hk.Axis("x", 0, 1, "exit")],
        controls=hk.Choices([-1, 1]),
        drift=lambda x, u: u,
        obstacle=lambda x: jnp.abs(x - 0.5) - 0.005,
        target=lambda x: 0.64 - x**2,
        objective=hk.Maximize(exit=lambda x: jnp.where(x >= 0.8, 1, 0.1), discount_rate=1),
    )
    exact = verdict_on(problem, lambda x: jnp.where(x < 0.5, 0.1 * jnp.exp(-x), jnp.exp(jnp.minimum(x - 0.8, 0))))
    assert exact.gap < 0.002


@pytest.mark.parametrize("offset", [0, 0.1])
def test_offset_is_found_under_a_weak_discount(offset):
    problem = hk.Problem(
        states=[hk.Axis("x", -1, 1)],
        drift=lambda x: -x,
        diffusion=0.3,
        objective=hk.Minimize(running=lambda x: x**2, discount_rate=0.002),
        params=offset,
    )
    verdict = verdict_on(problem, lambda x, params: (x**2 + 0.09 / 0.002) / 2.002 + params)
    assert verdict.excess == pytest.approx(-offset, abs=0.02)


def test_cube_passes_and_its_reciprocal_does_not():
    problem = hk.gallery.get("cube-exit", dim=12).problem
    for sign in (1, -1):
        variant = problem.replace(params=sign)
        assert verdict_on(variant, lambda x, params: jnp.exp(params * (jnp.abs(x).max() - 1))).ok == (sign == 1)


def test_endless_gain_is_noticed():
    verdict = verdict_on(hk.gallery.get("three-peaks").problem.replace(discount_rate=0), peaks("middle"))
    assert verdict.endless_gain and not verdict.ok


def test_value_of_a_poor_policy_passes_as_that():
    assert hk.verify(hk.evaluate(hk.gallery.get("three-peaks").problem, 1.0)).gap < 0.01


def test_bad_input():
    problem = hk.gallery.get("three-peaks").problem
    with pytest.raises(hk.ProblemError, match="from_function"):
        hk.verify(lambda x: x)
    with pytest.raises(hk.ProblemError, match="value is nan at x="):
        verdict_on(problem, lambda x: jnp.log(x[0] - 0.5))
