"""The grid solver on deterministic problems with closed-form answers."""

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_accurate, window_points
from scipy.linalg import solve_continuous_lyapunov

import hjbkit as hk


def walker(axis, objective, **rest):
    return hk.Problem(states=[axis], controls=hk.Choices([-1, 1]), drift=lambda x, u: u, objective=objective, **rest)


def drifter(axis, drift, objective):
    return hk.Problem(states=[axis], drift=drift, objective=objective)


def compass(count):
    angles = 2 * np.pi * np.arange(count) / count
    return hk.Choices(np.column_stack([np.cos(angles), np.sin(angles)]))


def least_time(x, v):
    side = np.sign(x + v * np.abs(v) / 2)
    return side * v + 2 * np.sqrt(side * x + v**2 / 2)


LINES = {
    "a bad exit is passed up": (
        lambda: walker(hk.Axis("x", 0, 1, "exit"), hk.Maximize(exit=lambda x: 3 * x[0] - 2, discount_rate=1)),
        lambda x: np.exp(x - 1),
    ),
    "a good exit cannot be taken against the flow": (
        lambda: drifter(hk.Axis("x", 0, 1, "exit"), 1.0, hk.Maximize(exit=lambda x: 5 - 4 * x[0], discount_rate=1)),
        lambda x: np.exp(x - 1),
    ),
    "reflect": (
        lambda: drifter(hk.Axis("x", 0, 1, "reflect"), 1.0, hk.Maximize(running=lambda x: x[0], discount_rate=1)),
        lambda x: x + 1 - np.exp(x - 1),
    ),
    "constrain": (
        lambda: walker(hk.Axis("x", 0, 1, "constrain"), hk.Maximize(running=lambda x: x[0], discount_rate=1)),
        lambda x: x + 1 - np.exp(x - 1),
    ),
    "periodic": (
        lambda: drifter(
            hk.Axis("x", 0, 2 * np.pi, "periodic"),
            1.0,
            hk.Maximize(running=lambda x: jnp.cos(x[0]), discount_rate=0.01),
        ),
        lambda x: (0.01 * np.cos(x) - np.sin(x)) / (1 + 0.01**2),
    ),
    "log axis": (
        lambda: drifter(
            hk.Axis("x", 0.01, 100, scale="log"),
            lambda x: 0.3 * x,
            hk.Maximize(running=lambda x: jnp.sqrt(x[0]), discount_rate=0.5),
        ),
        lambda x: np.sqrt(x) / 0.35,
    ),
    "a target far outside the window": (
        lambda: walker(hk.Axis("x", 0, 1), hk.Maximize(exit=1, discount_rate=0.1), target=lambda x: 12 - x[0]),
        lambda x: np.exp(0.1 * (x - 12)),
    ),
    "paths that run away slower than the discount": (
        lambda: drifter(hk.Axis("x", -1, 1), lambda x: x, hk.Minimize(running=lambda x: x[0] ** 2, discount_rate=3)),
        lambda x: x**2,
    ),
    "a tiny discount": (
        lambda: walker(hk.Axis("x", -1, 1), hk.Minimize(running=lambda x: x[0] ** 2, discount_rate=1e-3)),
        lambda x: np.abs(x) ** 3 / 3 - 1e-3 * x**4 / 12,
    ),
    "rest between nodes": (
        lambda: walker(hk.Axis("x", -1, 1), hk.Minimize(running=lambda x: jnp.abs(x[0] - 0.1234), discount_rate=0)),
        lambda x: (x - 0.1234) ** 2 / 2,
    ),
    "a gain that dies out between nodes": (
        lambda: drifter(
            hk.Axis("x", -1, 1.37), lambda x: -x, hk.Maximize(running=lambda x: x[0] ** 2, discount_rate=0)
        ),
        lambda x: x**2 / 2,
    ),
    "idling beats a costly exit": (
        lambda: walker(
            hk.Axis("x", 0, 1, "exit"),
            hk.Minimize(running=lambda x: jnp.maximum(x[0] - 0.5, 0), exit=5, discount_rate=0),
        ),
        lambda x: np.maximum(x - 0.5, 0) ** 2 / 2,
    ),
    "part of the window cannot get home": (
        lambda: walker(
            hk.Axis("x", -2, 2), hk.Minimize(running=1, discount_rate=0), target=lambda x: jnp.abs(x[0]) - 0.2
        ).replace(drift=lambda x, u: u + jnp.where(x[0] > 1, 2, 0)),
        lambda x: np.where(x < 1, np.maximum(np.abs(x) - 0.2, 0), np.inf),
    ),
    "undefined where no path goes": (
        lambda: drifter(
            hk.Axis("x", 0.5, 2),
            lambda x: 1 - x,
            hk.Maximize(running=lambda x: x[0] + 0 * jnp.sqrt(x[0]), discount_rate=1),
        ),
        lambda x: (x + 1) / 2,
    ),
    "no motion": (
        lambda: hk.Problem(states=[hk.Axis("x", 0, 1)], objective=hk.Maximize(running=lambda x: x[0], gamma=0.5)),
        lambda x: x / np.log(2),
    ),
    "stiff": (
        lambda: drifter(
            hk.Axis("x", -1, 1), lambda x: -1e4 * x, hk.Minimize(running=lambda x: x[0] ** 2, discount_rate=1)
        ),
        lambda x: x**2 / (2e4 + 1),
    ),
}


@pytest.mark.parametrize("name", LINES)
def test_one_state(name):
    build, exact = LINES[name]
    assert_accurate(hk.solve(build()), lambda x: exact(x[:, 0]))


def test_cost_that_outgrows_the_discount_is_infinite_only_where_it_cannot_be_avoided():
    problem = walker(hk.Axis("x", -2, 2), hk.Minimize(running=lambda x: x[0] ** 2, discount_rate=1))
    solution = hk.solve(problem.replace(drift=lambda x, u: x + u))
    home = np.log(2)  # from 0.5, x = 1 - exp(t) / 2 reaches zero at this time
    assert solution.value(0.5) == pytest.approx(1 - np.exp(-home) - home + (np.exp(home) - 1) / 4, abs=1e-3)
    assert solution.value([-1.5, 1.1]).tolist() == [np.inf, np.inf]


def time_around_the_disc(start, directions):
    """Along a tangent, an arc of radius 0.4, and a tangent to within 0.1 of (-0.7, 0)."""
    first = np.arctan2(start[1], start[0]) + np.arccos(0.4 / np.hypot(*start))
    arc = 0.4 * np.exp(1j * np.linspace(first, np.pi - np.arccos(0.4 / 0.7), 1000))
    legs = np.diff([complex(*start), *arc, -0.7 + 0.1 * np.sign(arc[-1] + 0.7)])
    half = np.pi / directions
    return np.abs(legs) @ np.cos(np.angle(legs) % (2 * half) - half) / np.cos(half)


def test_obstacle_is_walked_around():
    problem = hk.Problem(
        states=[hk.Axis("x", -1, 1, "constrain"), hk.Axis("y", -1, 1, "constrain")],
        controls=compass(24),
        drift=lambda x, u: u,
        obstacle=lambda x: jnp.hypot(*x) - 0.4,
        target=lambda x: jnp.hypot(x[0] + 0.7, x[1]) - 0.1,
        objective=hk.Minimize(running=1, discount_rate=0),
    )
    solution = hk.solve(problem, hk.Grid(points=101))
    # The taut string is 1.535509 and 1.227196 long, but between two of the 24 directions one is slower.
    starts = np.array([[0.7, 0], [0.5, 0.5]])
    assert solution.value(starts) == pytest.approx([time_around_the_disc(x, 24) for x in starts], abs=0.012)
    assert solution.value([[0, 0], [0.282, 0.282]]).tolist() == [np.inf, np.inf]
    assert np.isfinite(solution.value([0.284, 0.284]))
    x = window_points(problem, 128)
    x = np.vstack([x[np.hypot(*x.T) > 0.4], [0.284, 0.284], [1, 1]])
    paths = hk.simulate(problem, solution.policy, x)
    assert set(paths.ended_by.ravel()) == {"target"}
    assert paths.returns[:, 0] == pytest.approx(solution.value(x), abs=0.03)


def test_states_that_cannot_stop_in_time_are_infeasible():
    problem = hk.Problem(
        states=[hk.Axis("x", -1, 1, "constrain"), hk.Axis("v", -2.5, 2.5)],
        controls=hk.Choices([-1, 1]),
        drift=lambda x, u: (x[1], u),
        objective=hk.Maximize(running=lambda x: x[0], discount_rate=1),
    )
    solution = hk.solve(problem, hk.Grid(points=201))
    x = window_points(problem, 512)
    overshoot = np.abs(x[:, 0] + x[:, 1] * np.abs(x[:, 1]) / 2) - 1
    finite = np.isfinite(solution.value(x))
    assert finite[overshoot < -0.05].all() and not finite[overshoot > 0.05].any()
    safe = x[overshoot < -0.05][:64]
    paths = hk.simulate(problem, solution.policy, safe, record=False)
    assert paths.returns[:, 0] == pytest.approx(solution.value(safe), abs=0.05)


def test_least_time_with_paths_far_outside_the_window():
    problem = hk.Problem(
        states=[hk.Axis("x", -1, 1), hk.Axis("v", -4, 4)],
        controls=hk.Choices([-1, 1]),
        drift=lambda x, u: (x[1], u),
        target=lambda x: (
            (lambda s: s * x[1] + 2 * jnp.sqrt(jnp.abs(s * x[0] + x[1] ** 2 / 2)))(
                jnp.sign(x[0] + x[1] * jnp.abs(x[1]) / 2)
            )
            - 1
        ),
        objective=hk.Minimize(running=1, discount_rate=0),
    )
    assert_accurate(hk.solve(problem, hk.Grid(tol=3e-3)), lambda x: np.maximum(least_time(*x.T) - 1, 0), 3e-3)


def test_policy_makes_progress_where_waiting_is_free():
    problem = hk.Problem(
        states=[hk.Axis("x", -1, 1, "reflect"), hk.Axis("y", -1, 1, "reflect")],
        controls=compass(4),
        drift=lambda x, u: u,
        target=lambda x: jnp.hypot(x[0] - 0.3, x[1]) - 0.2,
        objective=hk.Maximize(exit=1, discount_rate=0),
    )
    solution, x = hk.solve(problem, hk.Grid(points=41)), window_points(problem, 32)
    assert solution.value(x) == pytest.approx(1)
    assert hk.simulate(problem, solution.policy, x).returns == pytest.approx(1)


def test_fuller_with_its_rest_point_between_nodes():
    case = hk.gallery.get("fuller")
    assert_accurate(hk.solve(case.problem, hk.Grid(points=60)), case.exact_value)


@pytest.mark.parametrize(("dim", "points"), [(3, 21), (4, 11)])
def test_leaving_a_cube(dim, points):
    problem = hk.Problem(
        states=[hk.Axis(f"x{k}", -1, 1, "exit") for k in range(dim)],
        controls=hk.Choices(np.vstack([np.eye(dim), -np.eye(dim)])),
        drift=lambda x, u: u,
        objective=hk.Maximize(exit=1, discount_rate=1),
    )
    assert_accurate(hk.solve(problem, hk.Grid(points=points)), lambda x: np.exp(np.abs(x).max(axis=1) - 1), 0.03)


def test_evaluate_a_linear_feedback():
    problem = hk.gallery.get("fuller").problem.replace(discount_rate=0.2, controls=hk.Box(-np.inf, np.inf))
    solution = hk.evaluate(problem, lambda x: -x[0] - 0.5 * x[1])
    closed_loop = np.array([[0, 1], [-1, -0.5]]) - 0.1 * np.eye(2)
    quadratic = solve_continuous_lyapunov(closed_loop.T, -np.diag([1.0, 0]))
    assert_accurate(solution, lambda x: np.einsum("ni,ij,nj->n", x, quadratic, x))
    assert solution.policy([0.3, 0.2]) == pytest.approx(-0.4)
    assert np.abs(solution.residual(window_points(problem))).mean() < 0.01


def test_evaluate_a_switching_feedback_without_discount():
    case = hk.gallery.get("fuller")
    solution = hk.evaluate(
        case.problem, lambda x: -jnp.sign(x[0] + 0.444624 * x[1] * jnp.abs(x[1])), hk.Grid(points=100)
    )
    assert_accurate(solution, case.exact_value, 2e-3)


def test_evaluate_a_constant_and_a_solved_policy():
    case = hk.gallery.get("three-peaks")
    x = np.array([0.1, 0.3])
    assert hk.evaluate(case.problem, -1).value(x) == pytest.approx(0.5**x, abs=1e-4)
    assert_accurate(hk.evaluate(case.problem, hk.solve(case.problem).policy), case.exact_value, 2e-3)


def test_new_numbers_and_new_sizes_compile_nothing(compilations):
    def build(speed, high, rate):
        return walker(
            hk.Axis("x", 0, high, "exit"), hk.Maximize(exit=1, discount_rate=rate), params={"speed": speed}
        ).replace(drift=lambda x, u, params: u * params["speed"])

    hk.solve(build(1, 1, 1)).value(0.5)
    compilations.clear()
    solution = hk.solve(build(2.5, 3, 0.7), hk.Grid(points=333))
    assert solution.value([0.5, 2]) == pytest.approx(np.exp(-0.7 * np.array([0.5, 1]) / 2.5), rel=1e-4)
    assert not compilations


class TestRefusals:
    axis = hk.Axis("x", 0, 1, "reflect")

    @pytest.mark.parametrize(
        ("objective", "message"),
        [
            (hk.Maximize(running=1, discount_rate=0), "gain for ever.*discount_rate"),
            (hk.Minimize(running=1, discount_rate=0), "cost for ever.*discount_rate"),
        ],
    )
    def test_undiscounted_without_finite_value(self, objective, message):
        with pytest.raises(hk.ProblemError, match=message):
            hk.solve(walker(self.axis, objective))

    def test_gain_on_a_loop(self):
        with pytest.raises(hk.ProblemError, match="gain for ever"):
            hk.solve(walker(hk.Axis("x", 0, 1, "exit"), hk.Maximize(running=lambda x: x[0] - 0.9, discount_rate=0)))

    def test_gain_that_outgrows_the_discount(self):
        with pytest.raises(hk.ProblemError, match=r"high face of axis 'x'.*discount"):
            hk.solve(drifter(hk.Axis("x", 1, 2), lambda x: x, hk.Maximize(running=lambda x: x[0], discount_rate=0.5)))

    def test_constraint_that_cannot_be_kept(self):
        with pytest.raises(hk.ProblemError, match="breaks a constraint"):
            hk.solve(drifter(hk.Axis("x", 0, 1, "constrain"), 1.0, hk.Maximize(running=1, discount_rate=1)))

    def test_undefined_past_an_open_face(self):
        with pytest.raises(hk.ProblemError, match=r"low face of axis 'x'.*`running` returns NaN at x=-"):
            hk.solve(
                drifter(hk.Axis("x", 0.1, 1), -1.0, hk.Maximize(running=lambda x: jnp.sqrt(x[0]), discount_rate=1))
            )

    def test_undefined_on_a_sliver_of_the_window(self):
        running = hk.Maximize(running=lambda x: jnp.sqrt(jnp.abs(x[0] - 0.25) - 1e-4), discount_rate=1)
        with pytest.raises(hk.ProblemError, match=r"`running` returns NaN at x=0\.25"):
            hk.solve(walker(self.axis, running))

    def test_target_that_is_nowhere(self):
        problem = walker(self.axis, hk.Maximize(exit=1, discount_rate=1), target=lambda x: x[0] + 1)
        with pytest.raises(hk.ProblemError, match="reaches the target"):
            hk.solve(problem, hk.Grid(points=65))

    def test_grid_too_large(self):
        with pytest.raises(hk.ProblemError, match="GB of memory"):
            hk.solve(hk.gallery.get("cart-pole").problem, hk.Grid(points=1000))

    def test_tolerance_out_of_reach(self):
        with pytest.raises(hk.AccuracyError, match="out of reach") as caught:
            hk.solve(hk.gallery.get("three-peaks").problem, hk.Grid(tol=1e-12, memory=0.01))
        assert caught.value.solution.value(0.2) == pytest.approx(0.870551, abs=1e-4)

    @pytest.mark.parametrize("options", [{"tol": 0}, {"tol": "small"}, {"points": 2}, {"points": 10.5}])
    def test_bad_options(self, options):
        with pytest.raises(hk.ProblemError, match=next(iter(options))):
            hk.Grid(**options)
