import jax
import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import hjbkit as hk

LINE, SIDES = [hk.Axis("x", 0, 1)], hk.Choices([-1, 1])


def walk(rows=4000, low=0.0, high=1.0, reward=lambda x: x, seed=0):
    """Unit speed either way, from scattered starts."""
    random = np.random.default_rng(seed)
    x, u, dt = (random.uniform(low, high, rows), random.choice([-1.0, 1.0], rows), random.uniform(1e-3, 1e-2, rows))
    paid = reward(x + u * dt / 2) * dt
    return {"x": x, "u": u, "reward": paid, "dt": dt, "next_x": x + u * dt, "terminated": np.zeros(rows, bool)}


def identify(log, states=LINE, controls=SIDES, discount_rate=1):
    return hk.identify(log, states=states, controls=controls, discount_rate=discount_rate)


def coefficients(problem, x, u):
    objective, x, u = problem.objective, np.array(x, float), u and np.array(u)

    with jax.enable_x64(True):
        functions = problem.drift, problem.diffusion or (lambda *_: 0), objective.running
        return [np.asarray(jax.jit(function)(x, u, problem.params)) for function in functions]


@pytest.mark.parametrize("dt", [0.2, 0.001])
def test_exact_samples_of_a_noisy_oscillator_give_its_coefficients_at_any_step(dt):
    random, rows, system = (np.random.default_rng(0), 10_000 if dt > 0.1 else 300_000, np.array([[0, 1], [-2, -1]]))
    blocks = linalg.expm(dt * np.block([[-system, np.diag([0, 0.09])], [np.zeros((2, 2)), system.T]]))
    flow = blocks[2:, 2:].T
    x, u = random.uniform(-1.5, 1.5, (rows, 2)), random.uniform(-1, 1, rows)
    next_x = x @ flow.T + np.outer(u, np.linalg.solve(system, flow - np.eye(2))[:, 1])
    next_x += random.multivariate_normal([0, 0], flow @ blocks[:2, 2:], rows)
    log = {"x": x, "u": u, "reward": -(u**2) * dt, "dt": dt, "next_x": next_x, "terminated": False}
    found = identify(log, [hk.Axis("position", -1, 1), hk.Axis("speed", -1, 1)], hk.Box(-np.inf, np.inf))
    drift, diffusion, running = coefficients(found.problem, [0.5, -0.4], 0.3)
    np.testing.assert_allclose(drift, [-0.4, -0.3], atol=0.06)
    np.testing.assert_allclose([*diffusion, running], [0, 0.3, -0.09], atol=0.01)
    assert found.report.noise_ratio["speed"] == pytest.approx(1, abs=0.1)
    np.testing.assert_allclose([found.problem.controls.low, found.problem.controls.high], [-1, 1], atol=0.01)


def test_prices_on_a_log_axis():
    random = np.random.default_rng(0)
    x = np.exp(random.uniform(-1, 1, 40_000))
    next_x = x * np.exp((0.3 - 0.4**2 / 2) * 0.1 + 0.4 * 0.1**0.5 * random.normal(size=len(x)))
    log = {"x": x, "reward": 0.05 * (x + next_x), "dt": 0.1, "next_x": next_x, "terminated": False}
    problem = identify(log, [hk.Axis("price", 0.5, 2, scale="log")], None).problem
    np.testing.assert_allclose(np.hstack(coefficients(problem, [1.5], None)), [0.45, 0.6, 1.5], atol=0.03)


def test_ends_and_their_payoff_laws_are_found_inside_a_window():
    log, random = walk(60_000, 0.2, 0.9, reward=lambda x: 0 * x), np.random.default_rng(1)
    low, high = log["next_x"] < 0.2, log["next_x"] > 0.9
    log["terminated"] = low | high
    log["reward"] = 0.5 * low + high * random.exponential(size=len(low))
    solution = hk.solve(identify(log).problem)
    x = np.array([0.25, 0.6, 0.85])
    mean = log["reward"][high].mean()
    np.testing.assert_allclose(solution.value(x), np.maximum(0.5 * np.exp(0.2 - x), mean * np.exp(x - 0.9)), atol=3e-3)
    paid = hk.simulate(solution.problem, solution.policy, 0.89, paths=2000).returns
    assert stats.wasserstein_distance(paid, log["reward"][high] * np.exp(-0.01)) < 0.06


def test_a_round_goal_is_found():
    random, moves = np.random.default_rng(0), np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
    x = random.uniform(-1, 1, (30_000, 2))
    x = x[np.hypot(x[:, 0] - 0.3, x[:, 1]) > 0.25]
    u = random.choice(moves, len(x))
    next_x = x + 0.03 * u
    ended = np.hypot(next_x[:, 0] - 0.3, next_x[:, 1]) <= 0.25
    log = {"x": x, "u": u, "reward": np.full(len(x), -0.03), "dt": 0.03, "next_x": next_x, "terminated": ended}
    found = identify(log, [hk.Axis("east", -1, 1), hk.Axis("north", -1, 1)], hk.Choices(moves))
    tried = random.uniform(-1, 1, (2000, 2))
    level = np.array([found.problem.target(point, found.problem.params) for point in tried])
    gap = np.hypot(tried[:, 0] - 0.3, tried[:, 1]) - 0.25
    assert np.array_equal((level < 0)[abs(gap) > 0.03], (gap < 0)[abs(gap) > 0.03])
    assert found.report.missed_endings < 0.05


class TestThinData:
    def test_policy_stays_where_the_log_was_though_the_reward_seems_to_rise_on(self):
        found = identify(walk(high=0.5))
        solution = hk.solve(found.problem)
        assert solution.policy([0.1, 0.45, 0.6, 0.9]).tolist() == [1, 1, -1, -1]
        assert solution.value(np.linspace(0, 1, 50)).max() < 0.52
        assert found.report.is_thin([0.3, 0.7]).tolist() == [False, True]
        assert found.report.thin_ranges["x"] == pytest.approx((0.53, 1), abs=0.03)
        assert "thin data        on 4" in str(found.report)

    def test_policy_avoids_a_control_where_it_was_not_tried(self):
        log = pd.DataFrame(walk(8000))
        found = identify(log[(log.u < 0) | (log.x < 0.5)])
        assert hk.solve(found.problem).policy([0.3, 0.7]).tolist() == [1, -1]
        assert found.report.untried_share == pytest.approx(0.24, abs=0.03)

    def test_a_choice_that_was_never_made_is_left_out(self):
        assert identify(walk(), controls=hk.Choices([-1, 1, 5])).problem.controls.values.tolist() == [-1, 1]


def test_one_wild_reward_is_set_aside():
    log = walk()
    log["reward"][77] = -9999
    assert coefficients(identify(log).problem, [log["x"][77]], 1.0)[2] == pytest.approx(log["x"][77], abs=1e-3)


def test_noise_does_not_hide_a_gap_in_the_log():
    log = walk(20_000)
    log["next_x"] += 0.03 * np.random.default_rng(0).normal(size=20_000)
    report = identify(pd.DataFrame(log).query("abs(x - 0.5) > 0.05")).report
    assert report.is_thin([0.44, 0.5, 0.56]).tolist() == [False, True, False]


def test_a_plan_at_the_edge_of_the_padding_settles():
    random, moves = np.random.default_rng(0), np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
    x, u = random.uniform(-1.3, 1.3, (50_000, 2)), random.choice(moves, 50_000)
    next_x, cost = x + 0.01 * u + 0.005 * random.normal(size=x.shape), (x[:, 0] - 0.8) ** 2 + x[:, 1] ** 2
    log = {"x": x, "u": u, "reward": -0.01 * cost, "dt": 0.01, "next_x": next_x, "terminated": False}
    found = identify(log, [hk.Axis("a", -1, 1), hk.Axis("b", -1, 1)], hk.Choices(moves), discount_rate=0.5)
    t = np.linspace(0, 1.6, 1000)  # straight to the goal
    assert hk.solve(found.problem).value([-0.8, 0]) == pytest.approx(
        -np.trapezoid(np.exp(-t / 2) * (1.6 - t) ** 2, t), abs=0.03
    )


def test_a_rare_choice_keeps_its_large_noise():
    log, random = walk(15_000), np.random.default_rng(1)
    log["u"] = np.where(random.random(15_000) < 0.03, 1.0, -1.0)
    noise = np.where(log["u"] > 0, 0.5, 0.02) * np.sqrt(log["dt"]) * random.normal(size=15_000)
    problem = identify(log | {"next_x": log["x"] + noise}).problem
    np.testing.assert_allclose([coefficients(problem, [0.5], u)[1][0] for u in (-1.0, 1.0)], [0.02, 0.5], rtol=0.1)


def test_held_out_error_shows_a_missing_state():
    log = walk()
    hidden = log | {"next_x": log["next_x"] + log["dt"] * np.sin(np.arange(4000) / 9)}
    assert identify(log).report.step_error["x"] < 1e-6 < 0.4 < identify(hidden).report.step_error["x"]


def test_every_layout_of_a_table_gives_one_report():
    one, other = walk(500), walk(500, seed=1)
    log = one | {name: np.column_stack([one[name], other[name]]) for name in ("x", "next_x")}
    rest = {name: one[name] for name in ("u", "reward", "dt", "terminated")}
    parts = one["x"], other["x"], one["next_x"], other["next_x"]
    tables = [
        pd.DataFrame(rest | {"x": list(log["x"]), "next_x": log["next_x"].tolist()}),
        pd.DataFrame(rest | dict(zip(["a", "b", "next_a", "next_b"], parts, strict=True))),
        pd.DataFrame(rest | dict(zip(["x_0", "x_1", "next_x_0", "next_x_1"], parts, strict=True))).to_records(),
    ]
    states = [hk.Axis("a", 0, 1), hk.Axis("b", 0, 1)]
    timed = identify(log | {"dt": pd.to_timedelta(log["dt"], "s")}, states).report
    assert timed.duration == pytest.approx(log["dt"].sum())
    assert all(identify(table, states).report == identify(log, states).report for table in tables)


def spoilt(column, row, entry):
    log = pd.DataFrame(walk(200)).astype({column: object})
    log.loc[row, column] = entry
    return log


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (spoilt("reward", 17, np.nan), "'reward' is NaN in row 17"),
        (spoilt("next_x", 30, "n/a").iloc[10:], r"'next_x' is 'n/a' in row 20 \(index 30\)"),
        (spoilt("dt", 5, 0.0), "'dt' is 0.0 in row 5, but a time step must be positive"),
        (spoilt("u", 8, 0.5), r"'u' is 0.5 in row 8, but the `Choices` are"),
        (spoilt("terminated", 3, 2), "'terminated' is 2.0 in row 3"),
        (walk(200) | {"dt": np.ones(199)}, "'dt' has 199 rows and the states have 200, so row 199"),
        (walk(200) | {"u": np.ones(200)}, "'u' is 1.0 from row 0 to row 199: the control was never varied"),
        (pd.DataFrame(walk(200)).drop(columns="dt"), "no column 'dt'"),
        (walk(4000) | {"terminated": np.arange(4000) % 100 == 99}, "'terminated' is true in row 99.*time limit"),
        (walk(200, 5, 6), "Only 0 transitions start in or near the window"),
        ([1, 2, 3], "must be a DataFrame"),
    ],
)
def test_a_bad_log_is_named_by_column_and_row(log, message):
    with pytest.raises(hk.ProblemError, match=message):
        identify(log)


def test_a_control_that_follows_from_the_state_is_refused():
    log = walk(500)
    with pytest.raises(hk.ProblemError, match="'u' follows from the state"):
        identify(log | {"u": -0.7 * log["x"]}, controls=hk.Box(-1, 1))
