"""Deterministic problems on which a grid is easily fooled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_accurate, solved
from scipy.integrate import simpson

import hjbkit as hk

BOTH_WAYS = {"controls": hk.Choices([-1, 1]), "drift": lambda x, u: u}


def plane(ends="open"):
    return [hk.Axis("x", -1, 1, ends), hk.Axis("y", -1, 1, ends)]


def rotation(x):
    return x[1], -x[0]


def test_bounded_payoff_on_paths_that_run_away():
    objective = hk.Maximize(running=lambda x: 1 / (1 + x[0] ** 2), discount_rate=0.1)
    solution = hk.solve(hk.Problem(states=[hk.Axis("x", 0.5, 1)], drift=lambda x: x, objective=objective))
    t = np.linspace(0, 20, 4001)
    assert_accurate(solution, lambda x: simpson(np.exp(-0.1 * t) / (1 + (x * np.exp(t)) ** 2), x=t))


def test_growth_just_slower_than_the_discount():
    objective = hk.Maximize(running=lambda x: x[0], discount_rate=0.05)
    solution = hk.solve(hk.Problem(states=[hk.Axis("x", 1, 2)], drift=lambda x: 0.04 * x, objective=objective))
    assert_accurate(solution, lambda x: 100 * x[:, 0], 3e-3)


def test_closed_orbits_with_little_discount():
    problem = hk.Problem(
        states=plane(), drift=rotation, objective=hk.Minimize(running=lambda x: x @ x, discount_rate=0.02)
    )
    assert_accurate(hk.solve(problem, hk.Grid(points=129)), lambda x: 50 * (x**2).sum(axis=1), 0.01)


def test_closed_orbits_inside_a_constraint():
    problem = hk.Problem(states=plane("constrain"), drift=rotation, objective=hk.Minimize(running=1, discount_rate=1))
    assert hk.solve(problem, hk.Grid(points=129)).value([[0.3, 0], [0.65, 0.65], [0.8, 0.8]]) == pytest.approx(
        [1, 1, np.inf]
    )


def test_lightly_damped_and_undiscounted():
    problem = hk.Problem(
        states=plane(),
        drift=lambda x: (x[1], -x[0] - 0.1 * x[1]),
        objective=hk.Minimize(running=lambda x: x[1] ** 2, discount_rate=0),
    )
    assert_accurate(hk.solve(problem, hk.Grid(points=129)), lambda x: 5 * (x**2).sum(axis=1), 0.01)


def test_wall_thinner_than_a_cell():
    problem = hk.Problem(
        states=plane("constrain"),
        controls=hk.Choices([[1, 0], [-1, 0], [0, 1], [0, -1]]),
        drift=lambda x, u: u,
        obstacle=lambda x: jnp.maximum(jnp.abs(x[0] - 0.013) - 1e-4, x[1] - 0.5),
        target=lambda x: jnp.abs(x + 0.5).max() - 0.1,
        objective=hk.Minimize(running=1, discount_rate=0),
    )
    solution = hk.solve(problem, hk.Grid(points=101))
    # The wall's end is known to two cells of 0.02, which the way there and back counts twice. The policy adds a berth.
    assert solution.value([0.5, -0.5]) == pytest.approx(2.8, abs=0.1)
    assert hk.simulate(problem, solution.policy, [0.5, -0.5]).returns == pytest.approx([2.8], abs=0.15)


def test_error_estimate_sees_a_target_edge_between_nodes():
    moves = hk.Choices([[1, 0], [-1, 0], [0, 1], [0, -1]])
    problem = hk.Problem(
        states=plane("reflect"),
        controls=moves,
        drift=lambda x, u: u,
        target=lambda x: jnp.abs(x).max() - 0.05,
        objective=hk.Minimize(running=1, discount_rate=0),
    )
    assert_accurate(hk.solve(problem), lambda x: np.maximum(np.abs(x) - 0.05, 0).sum(axis=1), 3e-3)


def test_payoff_that_is_defined_only_in_the_target():
    objective = hk.Maximize(exit=lambda x: jnp.where(0.5 - x[0] ** 2 <= 0, 1, -1), discount_rate=1)
    solution = hk.solve(
        hk.Problem(
            states=[hk.Axis("x", 0, 1, "reflect")], target=lambda x: 0.5 - x[0] ** 2, objective=objective, **BOTH_WAYS
        )
    )
    assert solution.value(0.2) == pytest.approx(np.exp(0.2 - 0.5**0.5), abs=1e-3)


def test_log_axis_ends_exactly_on_its_bound():
    objective = hk.Maximize(exit=lambda x: x[0] >= 50, discount_rate=1)
    problem = hk.Problem(states=[hk.Axis("x", 1, 50, "exit", "log")], drift=lambda x: x, objective=objective)
    assert hk.solve(problem).value(25) == pytest.approx(0.5, abs=1e-3)
    assert hk.simulate(problem, None, 25).returns == pytest.approx([0.5])


def test_slow_axis_is_not_taken_for_endless_cost():
    problem = hk.Problem(
        states=[hk.Axis("phase", 0, 1, "periodic"), hk.Axis("wear", 0, 1, "exit")],
        drift=(1, 1e-4),
        objective=hk.Minimize(running=1, discount_rate=0),
    )
    assert hk.solve(problem, hk.Grid(points=33)).value([0.5, 0.1]) == pytest.approx(9000, rel=0.02)


def test_rest_does_not_hide_endless_gain():
    objective = hk.Maximize(running=lambda x, u: u - x[0] ** 2, discount_rate=0)
    with pytest.raises(hk.ProblemError, match="gain for ever"):
        hk.solve(
            hk.Problem(
                states=[hk.Axis("x", -1, 1)], controls=hk.Choices([0, 1]), drift=lambda x: -x, objective=objective
            )
        )


def test_almost_no_discount():
    objective = hk.Minimize(running=lambda x: jnp.abs(x[0] - 0.1234), discount_rate=1e-6)
    assert_accurate(
        hk.solve(hk.Problem(states=[hk.Axis("x", -1, 1)], objective=objective, **BOTH_WAYS)),
        lambda x: (x[:, 0] - 0.1234) ** 2 / 2,
    )


def test_policy_holds_up_where_paths_leave_the_window():
    problem = hk.Problem(
        states=[hk.Axis("angle", -np.pi, np.pi, "periodic"), hk.Axis("speed", -3, 3)],
        controls=hk.Choices([-0.3, 0.3]),
        drift=lambda x, u: (x[1], u - jnp.sin(x[0])),
        target=lambda x: 2 * (1 + jnp.cos(x[0])) + x[1] ** 2 - 0.09,
        objective=hk.Minimize(running=1, discount_rate=0),
    )
    solution, x = hk.solve(problem, hk.Grid(points=161)), [[3, -3], [-3, 3], [2, 3]]
    wrapped = hk.simulate(problem, lambda x: solution.policy(x), x, duration=30)
    assert wrapped.returns[:, 0] == pytest.approx(solution.value(x), rel=0.05)


def test_policy_can_be_compiled_directly():
    assert jax.jit(solved("three-peaks").policy)(0.1) == -1


def test_custom_derivative_rules_compile_nothing_again(compilations):
    problem = hk.Problem(
        states=[hk.Axis("x", 0, 1, "exit")],
        drift=lambda x, params: params + jax.nn.relu(x - 2),
        objective=hk.Maximize(exit=1, discount_rate=1),
        params=1,
    )
    hk.solve(problem)
    compilations.clear()
    assert hk.solve(problem.replace(params=2)).value(0) == pytest.approx(np.exp(-0.5), abs=1e-4)
    assert not compilations


@pytest.mark.parametrize("effort", [0, 0.1])
def test_policy_waits_beside_a_costly_end_without_falling_in(effort):
    """Either scheme takes it, depending on the cost of effort."""
    problem = hk.Problem(
        states=[hk.Axis("x", 0, 1, ends=("reflect", "exit"))],
        controls=hk.Box(-1, 1),
        drift=lambda x, u: u + 0.5,
        objective=hk.Maximize(running=lambda x, u: x[0] - effort * u**2, exit=-5.0, discount_rate=1),
    )
    solution = hk.solve(problem, hk.Grid(points=4097))
    paths = hk.simulate(problem, solution.policy, [0.2, 0.9], duration=10)
    assert paths.ended_by.ravel().tolist() == ["duration"] * 2
    assert paths.returns.ravel() == pytest.approx(solution.value([0.2, 0.9]), abs=0.02)


def test_steep_final_penalty():
    """Selling a million shares by a deadline. The penalty is 6,000 times the cost that is paid."""
    problem = hk.Problem(
        states=[hk.Axis("shares", 0, 1e6, ends=("exit", "open"))],
        controls=hk.Box(0, np.inf),
        drift=lambda x, u: -u,
        objective=hk.Minimize(
            running=lambda x, u: 2.5e-6 * u**2 + 1e-6 * x[0] ** 2, final=lambda x: 1e-2 * x[0] ** 2, horizon=5
        ),
    )
    solution = hk.solve(problem)
    assert solution.value(1e6) == pytest.approx(1e12 * 2.5e-12**0.5 / np.tanh(5 * 0.4**0.5), rel=1e-3)
    assert solution.report.error < 1e-3


def test_states_that_are_infeasible_only_past_the_window():
    """An epidemic with a cap on the infected, which could not be kept with twice the population."""
    problem = hk.Problem(
        states=[hk.Axis("S", 0, 1), hk.Axis("I", 1e-4, 0.05, ("open", "constrain"), "log")],
        controls=hk.Box(0, 0.8),
        drift=lambda x, u: jnp.array([-1, 1]) * 0.3 * (1 - u) * x[0] * x[1] - jnp.array([0, 0.1]) * x[1],
        objective=hk.Minimize(running=lambda x, u: u**2, discount_rate=1e-4),
    )
    solution = hk.solve(problem)
    (earned,) = hk.simulate(problem, solution.policy, [0.99, 0.01], duration=1500).returns
    assert earned == pytest.approx(solution.value([0.99, 0.01]), rel=0.03)


def test_a_rough_report_suggests_a_log_axis():
    problem = hk.Problem(
        states=[hk.Axis("infected", 0, 1, ends="reflect")],
        drift=lambda x: x * (1 - x),
        objective=hk.Minimize(running=lambda x: x[0], discount_rate=0.1),
    )
    assert "axis 'infected': give it scale='log'" in str(hk.solve(problem, hk.Grid(points=9)).report)
