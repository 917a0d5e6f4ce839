"""Noise, continuous controls, regimes, stopping and horizons, on problems with closed-form answers."""

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_accurate, assert_earns, true_error, window_points
from jax.scipy.special import ndtri
from scipy import integrate, linalg, special, stats

import hjbkit as hk

ANY = hk.Box(-np.inf, np.inf)


def on_line(low, high, ends="open", scale="linear", **rest):
    return hk.Problem(states=[hk.Axis("x", low, high, ends, scale)], **rest)


def square(ends="open", dim=2):
    return [hk.Axis(f"x{k}", -1, 1, ends) for k in range(dim)]


def call_price(x, left=1.0):
    d = (np.log(x / 100) + (0.05 + 0.3**2 / 2) * left) / (0.3 * np.sqrt(left))
    return x * stats.norm.cdf(d) - 100 * np.exp(-0.05 * left) * stats.norm.cdf(d - 0.3 * np.sqrt(left))


def call(scale="log"):
    objective = hk.Maximize(final=lambda x: jnp.maximum(x[0] - 100, 0), horizon=1, discount_rate=0.05)
    return on_line(50, 200, scale=scale, drift=lambda x: 0.05 * x, diffusion=lambda x: 0.3 * x, objective=objective)


def regulator(unit=1.0):
    """The control is measured in multiples of 1 / unit."""
    objective = hk.Minimize(running=lambda x, u: x[0] ** 2 + (u / unit) ** 2, discount_rate=1.5)
    return on_line(-1, 1, controls=ANY, drift=lambda x, u: u / unit, diffusion=0.5, objective=objective)


def investor(rate):
    """The value is finite only for a rate above 0.04125."""
    return on_line(
        1,
        10,
        scale="log",
        controls=hk.Box([0, -np.inf], np.inf),
        drift=lambda x, u: x * (0.02 + 0.05 * u[1]) - u[0],
        diffusion=lambda x, u: 0.2 * u[1] * x,
        objective=hk.Maximize(running=lambda x, u: 2 * jnp.sqrt(u[0]), discount_rate=rate),
    )


LINES = {
    "mean exit time": (
        lambda: on_line(0, 1, "exit", diffusion=1.0, objective=hk.Minimize(running=1, discount_rate=0)),
        lambda x: x * (1 - x),
    ),
    "chance to exit on the right": (
        lambda: on_line(
            0, 1, "exit", drift=1.0, diffusion=1.0, objective=hk.Maximize(exit=lambda x: x[0], discount_rate=0)
        ),
        lambda x: np.expm1(-2 * x) / np.expm1(-2),
    ),
    "reflected noise": (
        lambda: on_line(
            0, np.pi, "reflect", diffusion=1.0, objective=hk.Maximize(running=lambda x: jnp.cos(x[0]), discount_rate=1)
        ),
        lambda x: np.cos(x) / 1.5,
    ),
    "noise that dies at a constraint": (
        lambda: on_line(
            0,
            2,
            ("constrain", "open"),
            drift=lambda x: 1 - x,
            diffusion=lambda x: 0.5 * jnp.sqrt(x),
            objective=hk.Maximize(running=lambda x: x[0], discount_rate=1),
        ),
        lambda x: (x + 1) / 2,
    ),
    "a tiny control": (lambda: regulator(1e-4), lambda x: x**2 / 2 + 1 / 12),
    "a huge control": (lambda: regulator(1e6), lambda x: x**2 / 2 + 1 / 12),
    "log utility of a cake": (
        lambda: on_line(
            0.1,
            1e3,
            scale="log",
            controls=hk.Box(0, np.inf),
            drift=lambda x, u: -u,
            objective=hk.Maximize(running=lambda x, u: jnp.log(u), discount_rate=0.1),
        ),
        lambda x: 10 * (np.log(0.1 * x) - 1),
    ),
    "a bound that moves with the state": (
        lambda: on_line(
            0.5,
            2,
            scale="log",
            controls=hk.Box(0, lambda x: 0.5 * x),
            drift=lambda x, u: -u,
            diffusion=lambda x: 0.2 * x,
            objective=hk.Maximize(running=lambda x, u: u, discount_rate=1),
        ),
        lambda x: x / 3,
    ),
    "two hills in the control": (
        lambda: on_line(
            -1,
            1,
            "reflect",
            controls=hk.Box(-3, 4),
            objective=hk.Maximize(running=lambda x, u: x[0] * u - 5 * (u**2 - 1) ** 2, discount_rate=1),
        ),
        lambda x: np.max(
            [x * u - 5 * (u**2 - 1) ** 2 for u in np.outer([-1, 1], np.linspace(0.99, 1.03, 401)).ravel()], axis=0
        ),
    ),
    "controlled volatility": (
        lambda: on_line(
            -1,
            1,
            controls=hk.Box(0.2, 0.6),
            diffusion=lambda x, u: u,
            objective=hk.Maximize(final=lambda x: x[0] ** 2, horizon=2),
        ),
        lambda x: x**2 + 0.72,
    ),
    "undiscounted regulator": (
        lambda: on_line(
            -1,
            1.3,
            controls=ANY,
            drift=lambda x, u: u,
            objective=hk.Minimize(running=lambda x, u: x[0] ** 2 + u**2, discount_rate=0),
        ),
        lambda x: x**2,
    ),
    "a kink, with a smooth control": (
        lambda: on_line(
            -1,
            1,
            "exit",
            controls=ANY,
            drift=lambda x, u: u,
            objective=hk.Minimize(running=lambda x, u: 1 + u**2 / 4, discount_rate=0),
        ),
        lambda x: 1 - np.abs(x),
    ),
    "a narrow hill between convex slopes": (
        lambda: on_line(
            0,
            1,
            "reflect",
            controls=hk.Box(-1, 1),
            objective=hk.Maximize(
                running=lambda x, u: x[0] + jnp.maximum(u**2, 3 - 400 * (u - 0.3) ** 2), discount_rate=1
            ),
        ),
        lambda x: x + 3,
    ),
    "a rare escape": (
        lambda: on_line(
            -1, 1, "exit", drift=lambda x: -x, diffusion=0.3, objective=hk.Minimize(running=1, discount_rate=0)
        ),
        np.vectorize(
            lambda x: (
                np.sqrt(np.pi)
                / 0.3
                * integrate.quad(lambda z: np.exp((z / 0.3) ** 2) * special.erf(z / 0.3), abs(x), 1)[0]
            )
        ),
    ),
    "an undiscounted control in small units": (
        lambda: on_line(
            -1,
            1,
            "exit",
            controls=ANY,
            drift=lambda x, u: 1e6 * u,
            diffusion=1.0,
            objective=hk.Minimize(running=lambda x, u: 1 + (1e6 * u) ** 2 / 2, discount_rate=0),
        ),
        lambda x: np.log(np.cosh(2**0.5) / np.cosh(2**0.5 * x)),
    ),
    "a payoff that varies across the target's edge": (
        lambda: on_line(
            -1,
            1,
            "reflect",
            diffusion=1.0,
            target=lambda x: 0.77 - x[0] ** 2,
            objective=hk.Maximize(exit=lambda x: x[0] ** 2, discount_rate=0.5),
        ),
        lambda x: np.where(x**2 < 0.77, 0.77 * np.cosh(x) / np.cosh(0.77**0.5), x**2),
    ),
    "noise that grows with the control": (
        lambda: on_line(
            -2,
            2,
            controls=ANY,
            drift=lambda x, u: 0.5 * x + u,
            diffusion=lambda x, u: [[0.3 * x[0], 0.5 * u]],
            objective=hk.Minimize(running=lambda x, u: x[0] ** 2 + u**2, discount_rate=0.1),
        ),
        lambda x: np.roots([0.99 / 4 - 1, 0.99 + 0.25, 1]).max() * x**2,
    ),
    "a heavy tail": (lambda: investor(0.055), lambda x: 2 * np.sqrt(x / (2 * (0.055 - 0.04125)))),
    "a day of high volatility": (
        lambda: call().replace(
            diffusion=lambda x, t: x * jnp.where(jnp.abs(t - 0.4) < 0.002, 3, np.sqrt(0.054 / 0.996))
        ),
        call_price,
    ),
    "a digital option": (
        lambda: call().replace(final=lambda x: x[0] > 103.3),
        lambda x: np.exp(-0.05) * stats.norm.cdf((np.log(x / 103.3) + 0.005) / 0.3),
    ),
    "a cake with a deadline": (
        lambda: on_line(
            0,
            5,
            "constrain",
            controls=hk.Box(0, np.inf),
            drift=lambda x, u: -u,
            objective=hk.Maximize(running=lambda x, u: 2 * jnp.sqrt(u), horizon=10),
        ),
        lambda x: 2 * np.sqrt(10 * x),
    ),
    "a call": (call, call_price),
    "a call on a linear axis": (lambda: call("linear"), call_price),
    "coefficients that depend on time": (
        lambda: on_line(
            -1,
            1,
            drift=lambda x, t: 3 * jnp.cos(t),
            diffusion=lambda x, t: t / 2,
            objective=hk.Maximize(final=lambda x: x[0] ** 2, horizon=2),
        ),
        lambda x: (x + 3 * np.sin(2)) ** 2 + 2 / 3,
    ),
    "a deadline without noise": (
        lambda: on_line(
            -2,
            2,
            controls=hk.Choices([-1, 1]),
            drift=lambda x, u: u,
            objective=hk.Minimize(final=lambda x: jnp.abs(x[0]), horizon=1),
        ),
        lambda x: np.maximum(np.abs(x) - 1, 0),
    ),
    "when to cut a tree": (
        lambda: on_line(0, 3, drift=1.0, objective=hk.Maximize(stop=lambda x: x[0], discount_rate=0.5)),
        lambda x: np.where(x < 2, 2 * np.exp(x / 2 - 1), x),
    ),
    "a lottery at each exit": (
        lambda: on_line(
            0,
            1,
            "exit",
            controls=hk.Box(-1, 1),
            drift=lambda x, u: u,
            objective=hk.Maximize(exit=lambda x, quantile: 1 + x[0] + ndtri(quantile), gamma=0.3),
        ),
        lambda x: np.maximum(0.3**x, 2 * 0.3 ** (1 - x)),
    ),
}


@pytest.mark.parametrize("name", LINES)
def test_one_state(name):
    build, exact = LINES[name]
    assert_accurate(hk.solve(build()), lambda x: exact(x[:, 0]))


@pytest.mark.parametrize("unit", [1e-4, 1e6])
def test_control_in_raw_units(unit):
    assert hk.solve(regulator(unit)).policy([-1, 0.5]) / unit == pytest.approx([0.5, -0.25], rel=1e-3)


def test_values_at_later_times():
    solution = hk.solve(call())
    x = np.array([80.0, 100, 150])
    assert solution.value(x, t=0.7) == pytest.approx(call_price(x, 0.3), abs=5e-3)
    assert np.abs(solution.residual(x, t=0.3)).max() < 0.01
    assert_earns(solution, x, t=0.5)
    with pytest.raises(hk.ProblemError, match=r"t=1\.5 is outside"):
        solution.value(100, t=1.5)


def test_regimes_against_a_linear_system():
    generator, speeds = np.array([[-1, 0.5, 0.5], [2, -2, 0], [0, 3, -3]]), np.array([1.0, -2, 0])
    problem = on_line(
        -1,
        1,
        drift=lambda x, regime: jnp.array(speeds)[regime],
        regimes=generator,
        objective=hk.Maximize(running=lambda x: x[0], discount_rate=1),
    )
    solution = hk.solve(problem)
    expected = 0.5 + np.linalg.solve(np.eye(3) - generator, speeds)
    assert solution.value(0.5, regime=[0, 1, 2]) == pytest.approx(expected, abs=1e-3)
    assert_earns(solution, 0.5, regime=1, slack=0.005)


def test_switching_rate_chosen_by_the_control():
    problem = on_line(
        0,
        1,
        "reflect",
        controls=hk.Box(0, np.inf),
        regimes=lambda x, u: jnp.array([[-u, u], [0, 0]]),
        objective=hk.Maximize(running=lambda x, u, regime: regime * (1 + x[0]) - u**2 / 2, discount_rate=1),
    )
    solution, x = hk.solve(problem), np.array([0.0, 0.6])
    effort = np.sqrt(3 + 2 * x) - 1
    assert solution.policy(x) == pytest.approx(effort, rel=1e-4)
    assert solution.value(x) == pytest.approx(effort**2 / 2, rel=1e-4)


def test_two_controls_share_a_binding_constraint():
    """With no assets and much impatience, work pays for consumption: c = l, and 1 / c = 4 l."""
    problem = on_line(
        0,
        1,
        "constrain",
        controls=hk.Box([0, 0], [np.inf, 2]),
        drift=lambda x, u: u[1] - u[0],
        objective=hk.Maximize(running=lambda x, u: jnp.log(u[0]) - 2 * u[1] ** 2, discount_rate=0.5),
    )
    solution = hk.solve(problem)
    assert solution.policy(0.0) == pytest.approx([0.5, 0.5], rel=1e-3)
    assert solution.value(0.0) == pytest.approx(2 * (np.log(0.5) - 0.5), rel=1e-5)
    assert_earns(solution, [0.0, 0.5], slack=5e-3, paths=1)


def test_exit_time_from_a_disc_is_of_second_order():
    problem = hk.Problem(
        states=square("reflect"),
        diffusion=(1, 1),
        target=lambda x: 0.81 - x @ x,
        objective=hk.Minimize(running=1, discount_rate=0),
    )

    def exact(x):
        return np.maximum(0.81 - (x**2).sum(axis=1), 0) / 2

    coarse, fine = (hk.solve(problem, hk.Grid(points=points)) for points in (26, 101))
    assert true_error(coarse, exact) > 4**1.8 * true_error(fine, exact)
    assert_accurate(fine, exact)
    assert_earns(fine, [0.5, 0.5], dt=0.005, slack=0.003)


@pytest.mark.parametrize("noise", [[[0.5], [-0.37]], [[0.5, 0], [0.9, 0.2]]], ids=["rank one", "strongly correlated"])
def test_correlated_noise_across_a_kink(noise):
    problem = hk.Problem(
        states=square(), diffusion=noise, objective=hk.Maximize(running=lambda x: jnp.abs(x[0] - x[1]), discount_rate=2)
    )
    length = np.linalg.norm(np.subtract(*noise)) / 2

    def exact(x):
        gap = np.abs(x[:, 0] - x[:, 1])
        return (gap + length * np.exp(-gap / length)) / 2

    assert_accurate(hk.solve(problem), exact)


def test_steering_in_a_ball_with_noise():
    """The running cost is made so that the cost is |x|^2 + x0 x1."""
    slope = np.array([[2.0, 1], [1, 2]])

    def running(x):
        return x @ slope @ x / 2 + 0.7 * jnp.linalg.norm(slope @ x) - 0.18

    problem = hk.Problem(
        states=square(),
        controls=hk.Ball(0.7, 2),
        drift=lambda x, u: u,
        diffusion=(0.3, 0.3),
        objective=hk.Minimize(running=running, discount_rate=1),
    )
    solution = hk.solve(problem, hk.Grid(points=33))
    assert_accurate(solution, lambda x: np.einsum("ni,ij,nj->n", x, slope / 2, x))
    assert solution.policy([0.5, -0.2]) == pytest.approx(-0.7 * np.array([0.8, 0.1]) / np.hypot(0.8, 0.1), abs=0.007)


def test_bang_bang_box_is_solved_like_its_corners():
    case = hk.gallery.get("double-integrator")
    assert_accurate(hk.solve(case.problem.replace(controls=hk.Box(-1, 1)), hk.Grid(points=129)), case.exact_value, 2e-3)


def test_constraint_with_inertia_and_a_smooth_cost():
    problem = hk.Problem(
        states=[hk.Axis("x", -1, 1, "constrain"), hk.Axis("v", -2.5, 2.5)],
        controls=hk.Box(-1, 1),
        drift=lambda x, u: (x[1], u),
        objective=hk.Minimize(running=lambda x, u: x[0] ** 2 + u**2, discount_rate=1),
    )
    solution = hk.solve(problem, hk.Grid(points=161))
    quadratic = linalg.solve_continuous_are([[-0.5, 1], [0, -0.5]], [[0], [1]], np.diag([1, 0]), 1)
    x = np.array([[0.3, -0.2], [-0.2, 0.4]])  # from here no limit is ever met
    assert solution.value(x) == pytest.approx(np.einsum("ni,ij,nj->n", x, quadratic, x), abs=5e-3)
    assert np.isfinite(solution.value([[0, 1.2], [0, 1.6]])).tolist() == [True, False]


def test_evaluate_a_portfolio_rule():
    problem = hk.gallery.get("merton").problem
    solution = hk.evaluate(problem, lambda x: (0.04 * x[0], 0.5))
    assert_accurate(solution, lambda x: -1 / (0.04 * x[:, 0] * (0.05 + 0.02 + 0.03 - 0.04 - 0.01)))


def test_evaluate_and_simulate_a_stopping_rule():
    problem = hk.gallery.get("perpetual-put").problem
    solution = hk.evaluate(problem, None, stop=lambda x: x[0] <= 25)
    assert_accurate(solution, lambda x: np.where(x <= 25, 40 - x, 15 * (x / 25) ** -3.0)[:, 0])
    assert solution.should_stop([24, 28]).tolist() == [True, False]
    paths = hk.simulate(problem, None, 26, stop=lambda x: x[0] <= 25, paths=50, duration=5)
    assert paths.states[paths.ended_by == "stop"][:, -1].max() <= 25
    assert hk.evaluate(problem, None).value(20) == 0


def test_a_solution_with_everything_survives_its_file(tmp_path):
    problem = on_line(
        1,
        4,
        ("reflect", "open"),
        "log",
        controls=hk.Box(0, 1),
        drift=lambda x, u: -u * x,
        diffusion=lambda x, regime: 0.2 * (1 + regime) * x,
        regimes=[[-1, 1], [2, -2]],
        objective=hk.Maximize(
            running=lambda x, u: jnp.sqrt(u * x[0]), stop=lambda x: x[0] - 1.5, horizon=1, discount_rate=1
        ),
    )
    solution = hk.solve(problem, hk.Grid(points=65))
    solution.save(tmp_path / "all.nc")
    x, when = window_points(problem, 64), {"t": 0.4, "regime": 1}
    for loaded in (hk.load(tmp_path / "all.nc"), hk.load(tmp_path / "all.nc", problem)):
        for query in ("value", "gradient", "error", "policy", "should_stop"):
            np.testing.assert_allclose(getattr(loaded, query)(x, **when), getattr(solution, query)(x, **when))
    assert 0 < solution.should_stop(x, **when).mean() < 1
    assert solution.to_xarray()["value"].dims == ("t", "regime", "x")
    assert len(solution.plot(t=0.4).axes) == 5
    assert_earns(solution, [1.2, 2.0], slack=5e-3, **when)
    assert hk.evaluate(problem, solution.policy, hk.Grid(points=65)).value(x) == pytest.approx(
        solution.value(x), abs=5e-3
    )


def test_stopping_at_the_last_moment():
    solution = hk.solve(on_line(0, 1, "reflect", objective=hk.Maximize(running=0.1, stop=1, horizon=1)))
    assert solution.value(0.5) == pytest.approx(1.1)
    assert_earns(solution, 0.5, slack=1e-3, paths=1)


def test_target_that_appears_late():
    problem = on_line(
        0, 1, "reflect", target=lambda x, t: x[0] - (t - 0.5), objective=hk.Minimize(running=1, horizon=2)
    )
    assert hk.solve(problem).value(0.3) == pytest.approx(0.8, abs=5e-3)


def test_noisy_path_is_paid_inside_the_target():
    objective = hk.Maximize(exit=lambda x: jnp.abs(x[0]) <= 0.2, discount_rate=0)
    assert_earns(
        hk.solve(on_line(0, 1, "exit", diffusion=1.0, target=lambda x: x[0] ** 2 - 0.04, objective=objective)), 0.6
    )


def test_closed_form_candidate_has_no_residual():
    problem = hk.gallery.get("merton").problem
    candidate = hk.Solution.from_function(problem, lambda x: -1 / (0.04625**2 * x[0]))
    assert candidate.residual([0.1, 10]) == pytest.approx(0, abs=1e-7)
    assert candidate.policy(2.0) == pytest.approx([0.0925, 0.75], rel=1e-4)


ILL_POSED = [
    (lambda: investor(0.04), "no finite value"),
    (lambda: call().replace(horizon=None, final=None, running=lambda x: x[0]), "no finite value"),
    (lambda: regulator().replace(controls=hk.Box(0, 1), running=lambda x, u: -1 / u), "Hamiltonian is unbounded"),
    (
        lambda: regulator().replace(
            controls=hk.Box(0, 1), regimes=lambda x, u: (u - 0.01) * jnp.array([[-1, 1], [1, -1]])
        ),
        "no generator",
    ),
    (
        lambda: on_line(
            0, 1, "constrain", drift=lambda x: (x - 0.5) * (1 - x), objective=hk.Maximize(running=1, horizon=0.1)
        ),
        "cannot tell how far",
    ),
    (lambda: regulator().replace(running=lambda x: x[0] ** 2), "Hamiltonian is unbounded"),
    (lambda: regulator().replace(running=lambda x, u: -(u**2)), "Hamiltonian is unbounded"),
    (lambda: hk.gallery.get("dividends").problem.replace(controls=hk.Box(0, np.inf)), "Hamiltonian is unbounded"),
    (lambda: regulator().replace(states=[hk.Axis("x", -1, 1, "constrain")]), "breaks a constraint"),
    (lambda: regulator().replace(discount_rate=0), "no finite value"),
    (lambda: call().replace(horizon=None, final=None, running=lambda x: x[0] ** 2), "gain faster than the discount"),
    (lambda: regulator().replace(regimes=[[-1, 2], [1, -1]]), "no generator.*row 0"),
    (lambda: regulator().replace(regimes=[[1, -1], [1, -1]]), "no generator"),
    (lambda: regulator().replace(regimes=[1, -1]), "square matrix"),
    (lambda: regulator().replace(controls=hk.Box(1, lambda x: x[0])), "reversed"),
    (lambda: regulator().replace(diffusion=lambda x: jnp.ones((2, 2))), r"\(1, m\) matrix"),
    (lambda: regulator().replace(drift=lambda x, u, t: t * u), "no `horizon`"),
    (lambda: regulator().replace(final=1), "needs `horizon`"),
    (
        lambda: regulator().replace(regimes=np.zeros((3, 3)), drift=lambda x, regime: jnp.ones(2)[regime]),
        "past the end",
    ),
]


@pytest.mark.parametrize(("build", "message"), ILL_POSED, ids=[message for _, message in ILL_POSED])
def test_ill_posed_model_gets_no_numbers(build, message):
    with pytest.raises(hk.ProblemError, match=message):
        hk.solve(build())


def test_a_solutions_own_stopping_rule_can_be_passed_on():
    case = hk.gallery.get("perpetual-put")
    rule = hk.solve(case.problem).should_stop
    assert hk.evaluate(case.problem, None, stop=rule).value(36.0) == pytest.approx(5.787037, abs=2e-3)
    assert hk.simulate(case.problem, None, 25.0, stop=rule).returns == pytest.approx([15])
