"""Even and graded meshes: locating, interpolating and differencing on them, and solving on given nodes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_accurate, true_error

import hjbkit as hk
from hjbkit.grid.mesh.differences import second_differences, slopes
from hjbkit.grid.mesh.grading import Grading, Placement
from hjbkit.grid.mesh.interpolation import Surface, cubic_matrix, interpolate, resample, spread_onto
from hjbkit.grid.mesh.stencils import AFTER, BEFORE, CURVATURE, Stencils
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.model.space import State
from hjbkit.problem.space import space_of

SHARES = [np.linspace(0, 1, 25) ** 2, np.sin(np.linspace(0, np.pi / 2, 19))]


def make_mesh(graded, ends="reflect", padding=0):
    space = space_of([hk.Axis("x", -1, 2, ends), hk.Axis("y", 3, 4, "reflect")])
    layers = np.array([[[padding], [0]]] * 2)
    return TensorMesh(space, np.array([[24], [18]]), layers, grading=Grading.of(SHARES) if graded else None)


@pytest.fixture(params=[False, True], ids=["even", "graded"])
def mesh(request):
    return make_mesh(request.param)


@pytest.mark.parametrize("graded", [False, True])
@pytest.mark.parametrize(("ends", "padding"), [("reflect", 0), ("open", 5), ("periodic", 0)])
def test_position_undoes_coordinates(graded, ends, padding):
    mesh = make_mesh(graded, ends, padding)
    position = np.random.default_rng(0).uniform(0, 1, (2, 200)) * (mesh.counts - 1)
    y = mesh.coordinates(position)
    np.testing.assert_allclose(mesh.position(y), position, atol=1e-9)
    step = (mesh.coordinates(position + 1e-6) - y) / 1e-6
    np.testing.assert_allclose(mesh.cell(y) + 0 * y, step, rtol=1e-4)
    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(TensorMesh.position)(mesh, y), position, atol=1e-9)
    assert mesh.volumes.sum() == pytest.approx(np.ptp(mesh.nodes()[0]) if padding else 3)


def test_nodes_are_those_that_were_given():
    x, y = make_mesh(graded=True).axes()
    assert (x, y) == (pytest.approx(3 * SHARES[0] - 1), pytest.approx(SHARES[1] + 3))


def test_each_order_is_exact_on_its_polynomials(mesh):
    y, nodes = mesh.space.sample(100), mesh.nodes()
    nowhere = np.zeros(mesh.size, bool)

    def bilinear(y):
        return 1 + 2 * y[0] - y[1] + y[0] * y[1]

    def quadratic(y):
        return 50 * (y[0] + y[1]) + y[0] ** 2 - y[1] ** 2

    def cubic(y):
        return y[0] ** 3 * y[1] ** 3 - y[0] ** 2

    assert interpolate(mesh, bilinear(nodes), y) == pytest.approx(bilinear(y))
    assert Surface(mesh, quadratic(nodes), True)(y, 0) == pytest.approx(quadratic(y), abs=1e-9)
    assert cubic_matrix(mesh, State.of(y), nowhere, nowhere) @ cubic(nodes) == pytest.approx(cubic(y))
    other = make_mesh(mesh.grading is None)
    assert resample(mesh, bilinear(nodes), other) == pytest.approx(bilinear(other.nodes()))


def test_spreading_is_the_transpose_of_interpolating(mesh):
    random = np.random.default_rng(0)
    y, masses, table = mesh.space.sample(50), random.random(50), random.random(mesh.size)
    spread = spread_onto(mesh, y, np.zeros(50, int), masses)
    assert spread.min() >= 0
    assert spread @ table == pytest.approx(masses @ interpolate(mesh, table, y))


def test_differences_are_exact_on_polynomials(mesh):
    x, y = mesh.nodes()
    assert slopes(mesh, x**2 + x * y) == pytest.approx(np.array([2 * x + y, x]))
    inner = (x > -1) & (x < 2)
    assert second_differences(mesh, x**2, local=False)[0, inner] == pytest.approx(2 * mesh.spacing[0, 0] ** 2)
    stencils, along = Stencils.of(mesh), mesh.axes()[0]
    around = along[2:-2, None] + stencils.distances[0, 2:-2]
    for kind, power, expected in ((BEFORE, 3, 3), (AFTER, 3, 3), (CURVATURE, 4, 12)):
        found = np.sum(stencils.weights[0, 2:-2, kind] * around**power, axis=1)
        assert found == pytest.approx(expected * along[2:-2] ** 2, abs=1e-7)


def test_a_pin_gets_a_node_on_every_level():
    placement = Placement([None, None], np.array([[0.3141], [0.5]]))
    for cells in (6, 17, 1000):
        counts = np.full((2, 1), cells)
        mesh = TensorMesh(make_mesh(False).space, counts, np.zeros((2, 2, 1), int), grading=placement.grading(counts))
        for along, pin in zip(mesh.axes(), (-1 + 3 * 0.3141, 3.5), strict=True):
            assert np.abs(along - pin).min() < 1e-14
            assert np.diff(along).max() < 1.3 * np.diff(along).min()


def boundary_layer():
    """A strong drift away from the exit at 0 leaves a layer of width 0.01."""
    problem = hk.Problem(
        states=[hk.Axis("x", 0, 1, "exit")],
        drift=0.5,
        diffusion=0.1,
        objective=hk.Maximize(exit=lambda x: x[0], discount_rate=0),
    )
    return problem, lambda x: np.expm1(-100 * x[:, 0]) / np.expm1(-100)


def test_graded_nodes_resolve_a_layer_and_survive_a_file(tmp_path):
    problem, exact = boundary_layer()
    nodes = np.linspace(0, 1, 65) ** 3
    solution = hk.solve(problem, hk.Grid(nodes={"x": nodes}))
    assert_accurate(solution, exact, 1e-4)
    assert true_error(hk.solve(problem, hk.Grid(points=65)), exact) > 10 * true_error(solution, exact)
    solution.save(tmp_path / "a.nc")
    loaded, x = hk.load(tmp_path / "a.nc"), np.linspace(0, 0.1, 77)
    assert loaded.to_xarray()["x"].values == pytest.approx(nodes)
    assert loaded.value(x) == pytest.approx(solution.value(x), abs=1e-12)
    assert loaded.gradient(0.01) == pytest.approx([100 * np.exp(-1)], rel=0.02)
    assert jax.jit(loaded.value)(jnp.float32(0.01)) == pytest.approx(-np.expm1(-1), abs=1e-3)


@pytest.mark.parametrize(("name", "axis", "order"), [("fuller", "position", 1.3), ("noisy-pendulum", "angle", 2.5)])
def test_both_schemes_keep_their_order_on_graded_nodes(name, axis, order):
    case = hk.gallery.get(name)
    low, high = case.problem.states[0].low, case.problem.states[0].high
    errors = []
    for cells in (24, 48):
        share = np.linspace(0, 1, cells + 1)
        nodes = low + (high - low) * (share + 0.1 * np.sin(2 * np.pi * share))
        solution = hk.solve(case.problem, hk.Grid(points=cells + 1, nodes={axis: nodes}))
        assert_accurate(solution, case.exact_value, 1e-2)
        errors.append(true_error(solution, case.exact_value))
    assert errors[0] / errors[1] > 2**order


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([0, 0.5, 1], "maps axis names"),
        ({"positon": [-1, 0, 1]}, "Did you mean 'position'"),
        ({"position": [-1, 0.5, 0.2, 1]}, "0.5 is followed by 0.2"),
        ({"position": [-1, 0, 0.9]}, "to its high=1"),
        ({"position": [-1, 1]}, "three or more"),
        ({"position": [-1, 0, 1]}, "leaves out the axis 'velocity'"),
    ],
)
def test_bad_nodes(nodes, message):
    with pytest.raises(hk.ProblemError, match=message):
        hk.solve(hk.gallery.get("fuller").problem, hk.Grid(nodes=nodes))
