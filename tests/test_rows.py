"""The rows of both schemes, and the solves of a `PolicySystem`."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import hjbkit as hk
from hjbkit.dynamics.integrators.holds import HoldSchedule
from hjbkit.grid.adapt.refinement import fitted_order, refine_by_ratio
from hjbkit.grid.markov.occupation import occupation
from hjbkit.grid.markov.system import Method
from hjbkit.grid.mesh.grading import Grading
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.semi_lagrangian.assembly import build_chain
from hjbkit.grid.schemes.semi_lagrangian.fixed_point import solve_chain
from hjbkit.grid.schemes.upwind.operator import UpwindOperator
from hjbkit.model.scales import scales
from hjbkit.runtime.settings import own_settings

RATE = 0.3


@pytest.fixture(autouse=True)
def _in_float64():
    with own_settings():
        yield


def model_and_mesh(graded, running=lambda x: jnp.cos(x[0]) + x[1], **more):
    problem = hk.Problem(
        states=[hk.Axis("x", -1, 1, "reflect"), hk.Axis("y", -1, 1, "reflect")],
        drift=lambda x: (x[1] - 0.2 * x[0], -x[0] - 0.3 * x[1]),
        objective=hk.Maximize(running=running, discount_rate=RATE),
        **more,
    )
    share = np.linspace(0, 1, 21)
    grading = Grading.of([share + 0.05 * np.sin(2 * np.pi * share), share**1.2]) if graded else None
    return problem.model, TensorMesh(problem.space, np.full((2, 1), 20), np.zeros((2, 2, 1), int), grading=grading)


def upwind_system(graded, high_order, diffusion=((0.4, 0.2), (0.0, 0.3))):
    model, mesh = model_and_mesh(graded, diffusion=diffusion)
    upwind = UpwindOperator(model, mesh, scales(model), np.False_)
    smooth = np.tile((upwind.depth >= 2).all(axis=(0, 1)), (2, 1))
    process = upwind.stillest()
    return (upwind.system(process, smooth if high_order else None, np.zeros(mesh.size), 0.0), process, mesh, smooth[0])


@pytest.mark.parametrize("graded", [False, True])
def test_monotone_rows_are_a_discounted_chain_with_the_right_drift(graded):
    system, process, mesh, inner = upwind_system(graded, high_order=False, diffusion=(0.4, 0.3))
    moves = np.eye(mesh.size) - system.matrix.toarray()
    assert moves.min() > -1e-15
    assert 1 - moves.sum(axis=1) == pytest.approx(RATE * system.duration)
    for y, drift in zip(mesh.nodes(), process.drift, strict=True):
        assert (RATE * y - system.matrix @ y / system.duration)[inner] == pytest.approx(drift[inner], abs=1e-10)


@pytest.mark.parametrize("graded", [False, True])
def test_high_order_rows_are_exact_on_cubics_and_have_a_monotone_twin(graded):
    system, process, mesh, inner = upwind_system(graded, high_order=True)
    (x, y), (bx, by), c = mesh.nodes(), process.drift, process.covariance
    values = x**3 + x * y - y**2
    generated = bx * (3 * x**2 + y) + by * (x - 2 * y) + 3 * x * c[0, 0] + c[0, 1] - c[1, 1]
    assert (RATE * values - system.matrix @ values / system.duration)[inner] == pytest.approx(generated[inner])
    assert (np.eye(mesh.size) - system.matrix).min() < -1e-3
    assert (np.eye(mesh.size) - system.monotone).min() > -1e-15


@pytest.mark.parametrize("graded", [False, True])
def test_semi_lagrangian_rows_are_a_discounted_chain(graded):
    model, mesh = model_and_mesh(graded, running=1.0)
    sizes = scales(model)
    chain = build_chain(model, mesh, HoldSchedule.of(20, sizes), sizes).chain
    assert chain.weight.min() >= 0
    # A payoff of one is worth 1 / RATE whatever the move.
    assert chain.reward + chain.weight.sum(axis=2) / RATE == pytest.approx(1 / RATE)
    policy = solve_chain(chain, 1e-9, np.zeros(mesh.size), np.ones(mesh.size, bool))
    assert chain.system(policy).evaluate(np.zeros(mesh.size), 1e-12).values == pytest.approx(1 / RATE)


@pytest.mark.parametrize("method", Method)
def test_the_transposed_solve_is_the_adjoint(method):
    system = replace(upwind_system(graded=True, high_order=True)[0], method=method)
    starts = np.random.default_rng(0).random(len(system.rhs))
    values, converged = system.solve(system.rhs, 1e-11)
    assert converged and values == pytest.approx(np.linalg.solve(system.matrix.toarray(), system.rhs), abs=1e-7)
    assert system.solve_transposed(starts, 1e-11).values @ system.rhs == pytest.approx(starts @ values, rel=1e-8)


def test_occupation_adds_up_to_the_discounted_lifetime():
    system = upwind_system(graded=True, high_order=False)[0]
    start = 1.0 * (np.arange(len(system.rhs)) == 100)
    assert occupation(system, start, 1e-12) @ system.duration == pytest.approx(1 / RATE)


def test_refinement_finds_the_order_and_the_error():
    coarseness = np.array([8.0, 4, 2])
    order, errors = fitted_order(0.01 * (coarseness**1.5 - 1), coarseness, np.arange(0.5, 3, 0.25))
    assert (order, errors) == (1.5, pytest.approx(0.01))
    run = refine_by_ratio(
        solve=lambda cells, _: 1 + cells.item() ** -2.0,
        distance=lambda finer, coarser: coarser - finer,
        cells=np.array([[4]]),
        ratio=2,
        orders=(1, 2, 3),
        is_enough=lambda _, run: run.error < 1e-4,
    )
    assert run.finest - 1 == pytest.approx(run.error) == pytest.approx(128**-2)
