"""Queries, figures and files."""

import copy
import dataclasses
import gzip
import json
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import saved_problems
import xarray as xr
from conftest import solved, window_points

import hjbkit as hk
from hjbkit.solution import files

FILES = Path(__file__).with_name("files")


@pytest.fixture
def fuller():
    return solved("fuller", 65)


def test_queries_keep_the_shape_of_the_batch(fuller):
    x = np.full((3, 4, 2), 0.5)
    assert fuller.value(x).shape == fuller.policy(x).shape == fuller.error(x).shape == (3, 4)
    assert fuller.gradient(x)[2, 3] == pytest.approx(fuller.gradient([0.5, 0.5]))
    assert fuller.value(np.empty((0, 2))).shape == (0,)
    assert not fuller.should_stop(x).any()
    line = solved("three-peaks")
    assert line.value([0.1, 0.3]).tolist() == line.value([[0.1], [0.3]]).tolist()
    assert line.value(0.1).shape == ()


def test_gradient_residual_and_error_agree_with_the_closed_form(fuller):
    exact, x = hk.gallery.get("fuller").exact_value, window_points(fuller.problem)
    slopes = np.column_stack([(exact(x + step) - exact(x - step)) / 2e-6 for step in 1e-6 * np.eye(2)])
    assert np.abs(fuller.gradient(x) - slopes).mean() < 0.01
    assert np.abs(fuller.residual(x)).mean() < 0.01
    assert np.mean(np.abs(fuller.value(x) - exact(x)) <= fuller.error(x)) > 0.9
    assert fuller.error(x).mean() < 10 * np.abs(fuller.value(x) - exact(x)).mean()


def test_outside_the_window_only_the_policy_answers(fuller):
    with pytest.raises(hk.ProblemError, match=r"velocity=1\.5 is outside the window \[-1, 1\]"):
        fuller.value([[0, 0], [0, 1.5]])
    with pytest.raises(hk.ProblemError, match="position=nan"):
        fuller.policy([np.nan, 0])
    with pytest.raises(hk.ProblemError, match=r"2 coordinates \(position, velocity\)"):
        fuller.value([0.0, 0.0, 0.0])
    assert fuller.policy([[1.4, 0.2], [-100, 0]]).tolist() == [-1, 1]


@pytest.mark.parametrize("name", ["car-on-hill", "huggett", "american-put"])
def test_queries_work_inside_a_users_jit(name):
    solution = solved(name, 65)
    x = window_points(solution.problem, 64).astype(np.float32)
    value, control = jax.jit(jax.vmap(lambda x: (solution.value(x), solution.policy(x))))(x)
    np.testing.assert_allclose(value, solution.value(x), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(control, solution.policy(x), rtol=1e-6)
    assert jnp.isnan(jax.jit(solution.value)(x[0] + 1000))


def test_one_state_takes_a_short_cut_to_the_same_control(fuller, compilations):
    x = np.random.default_rng(0).uniform(-1.5, 1.5, (50, 2))
    together, first = fuller.policy(x), fuller.policy(x[0])
    assert jax.jit(lambda gain: gain * fuller.policy([*x[0]]))(2.0) == 2 * first
    compilations.clear()
    assert [fuller.policy(state) for state in x] == together.tolist()
    for length in range(40, 50):
        fuller.policy(x[:length]), fuller.value(x[:length].clip(-1, 1))
    assert not compilations
    with pytest.raises(hk.ProblemError, match="regime=1"):
        fuller.policy(x[0], regime=1)


def test_a_wrong_candidate_has_a_residual_and_the_right_one_has_none():
    problem = hk.gallery.get("three-peaks").problem
    right = hk.Solution.from_function(problem, lambda x: 0.5 ** x[0])
    assert right.residual([0.05, 0.15]) == pytest.approx(0, abs=1e-12)
    assert right.policy(0.1) == -1
    assert hk.simulate(problem, right.policy, 0.1).returns == pytest.approx([0.5**0.1])
    assert hk.Solution.from_function(problem, lambda x: x[0]).residual(0.2) == pytest.approx(1 - 0.2 * np.log(2))


def test_dataset_has_named_axes(fuller):
    dataset = fuller.to_xarray()
    assert dict(dataset.sizes) == {"position": 65, "velocity": 65}
    assert dataset["value"].sel(position=0, velocity=1) == pytest.approx(0.268394, abs=1e-3)
    assert dataset["policy"].sel(position=0.5, velocity=0.5) == -1


def test_any_text_may_name_an_axis(tmp_path):
    names = ["value", r"Δp/p [$\oops$]"]
    problem = hk.Problem(
        states=[hk.Axis(name, 0, 1, "reflect") for name in names],
        objective=hk.Maximize(running=lambda x: x[0], gamma=0.5),
    )
    hk.solve(problem, hk.Grid(points=5)).save(tmp_path / "a.nc")
    loaded = hk.load(tmp_path / "a.nc")
    assert list(loaded.to_xarray()["value_"].dims) == names
    figure = loaded.plot()
    figure.savefig(tmp_path / "a.png")
    assert figure.axes[0].get_ylabel() == names[1]


def test_a_dataset_with_a_greek_axis_can_be_written(tmp_path):
    dataset = hk.load(FILES / "everything-v1.nc").to_xarray()
    dataset.to_netcdf(tmp_path / "a.nc")
    assert xr.load_dataset(tmp_path / "a.nc").identical(dataset)


def test_figures_show_the_slice_that_was_asked_for():
    solution = solved("dubins-car", 17)
    figure = solution.plot("value", "policy", at={"x": 1.0})
    axes = figure.axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel(), axes.get_title("left")) == ("y", "heading", "Cost at x = 1")
    assert axes.collections[0].get_array()[0, -1] == pytest.approx(solution.value([1, 2, -np.pi]))
    with pytest.raises(hk.ProblemError, match="Did you mean 'heading'"):
        solution.plot(at={"headng": 0})
    plt.close("all")


class TestFiles:
    @pytest.fixture
    def path(self, fuller, tmp_path):
        fuller.save(tmp_path / "fuller.nc")
        return tmp_path / "fuller.nc"

    def test_round_trip(self, fuller, path):
        x, bare = window_points(fuller.problem), hk.load(path)
        bare.save(path)
        bare, whole = hk.load(path), hk.load(path, fuller.problem)
        assert bare.report == fuller.report
        for query in ("value", "gradient", "error", "policy"):
            np.testing.assert_array_equal(getattr(bare, query)(x), getattr(fuller, query)(x))
        np.testing.assert_array_equal(whole.residual(x), fuller.residual(x))
        with pytest.raises(hk.ProblemError, match=r"hk.load\(path, problem\)"):
            bare.residual(x)

    @pytest.mark.parametrize(
        ("change", "part"),
        [
            ({"drift": lambda x, u: (x[1], 1.001 * u)}, "drift"),
            ({"discount_rate": 0.1}, "discount_rate"),
            ({"target": lambda x: 9 - x[0]}, "target"),
        ],
    )
    def test_another_problem_is_refused(self, fuller, path, change, part):
        with pytest.raises(hk.ProblemError, match=f"differs in its `{part}`"):
            hk.load(path, fuller.problem.replace(**change))

    @pytest.mark.parametrize(
        "spoil",
        [
            lambda b: b[: len(b) // 2],
            lambda b: b"",
            lambda b: b"hello",
            lambda b: b[:9000] + bytes([b[9000] ^ 1]) + b[9001:],
        ],
    )
    def test_damage_is_noticed(self, path, spoil):
        path.write_bytes(spoil(path.read_bytes()))
        with pytest.raises(hk.ProblemError, match="damaged"):
            hk.load(path)

    def test_newer_file(self, path):
        xr.load_dataset(path).assign_attrs(format_version=99).to_netcdf(path)
        with pytest.raises(hk.ProblemError, match=r"version 99.*Upgrade"):
            hk.load(path)

    @pytest.mark.parametrize(
        ("cause", "raised"),
        [(OSError(28, "No space left"), hk.ProblemError), (KeyboardInterrupt("No space left"), KeyboardInterrupt)],
    )
    def test_failed_save_leaves_the_earlier_file(self, fuller, path, monkeypatch, cause, raised):
        def fail(dataset, target, **_):
            target.write_bytes(b"half")
            raise cause

        before = path.read_bytes()
        monkeypatch.setattr(xr.Dataset, "to_netcdf", fail)
        with pytest.raises(raised, match="No space left"):
            fuller.save(path)
        assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]

    def test_a_name_in_gz_is_compressed_and_opens(self, fuller, path):
        packed = path.with_suffix(".nc.gz")
        fuller.save(packed)
        assert gzip.decompress(packed.read_bytes()) == path.read_bytes()
        assert hk.load(packed).report == fuller.report
        assert hk.load(path.replace(packed)).report == fuller.report, "0.2.0 wrote such files uncompressed"

    @pytest.mark.skipif(sys.platform == "win32", reason="needs modes")
    def test_a_private_file_stays_private(self, fuller, path):
        path.chmod(0o600)
        fuller.save(path)
        assert path.stat().st_mode & 0o777 == 0o600

    def test_an_unknown_error_is_valid_json(self, fuller, path):
        unknown = copy.copy(fuller)
        unknown.report = dataclasses.replace(fuller.report, error=np.inf)
        unknown.save(path)
        json.loads(xr.load_dataset(path).attrs["description"], parse_constant=pytest.fail)
        assert hk.load(path).report.error == np.inf

    @pytest.mark.slow
    def test_an_array_of_two_gibibytes(self, path):
        files.write_file(path, "test", {}, {"big": (("entry",), np.arange(2**28 + 1.0))})
        assert files.read_file(path)[2]["big"][-1] == 2**28

    def test_a_pickle_of_0_2_0_still_opens(self):
        solution = pickle.loads((FILES / "three-peaks-0.2.0.pickle").read_bytes())
        assert solution.value(0.125) == pytest.approx(0.5**0.125)
        assert solution.residual(0.125) == pytest.approx(0, abs=1e-3)

    def test_evaluated_policy_is_stored(self, tmp_path):
        problem = hk.gallery.get("three-peaks").problem
        hk.evaluate(problem, lambda x: jnp.sign(x[0] - 0.3), hk.Grid(points=101)).save(tmp_path / "given.nc")
        loaded = hk.load(tmp_path / "given.nc", problem)
        assert loaded.policy([0.25, 0.35]).tolist() == [-1, 1]
        assert loaded.residual(0.25) == pytest.approx(0, abs=1e-3)

    @pytest.mark.parametrize(
        ("name", "x", "value", "control"), [("three-peaks", 0.1, 0.933, -1), ("merton", 1, -467.5, [0.04625, 0.75])]
    )
    def test_files_of_version_1_still_open(self, name, x, value, control):
        for problem in (None, hk.gallery.get(name).problem):
            loaded = hk.load(Path(__file__).parent / f"files/{name}-v1.nc", problem)
            assert loaded.value(x) == pytest.approx(value, rel=2e-3)
            assert loaded.policy(x) == pytest.approx(control, rel=2e-3)

    @pytest.mark.parametrize("record", sorted(FILES.glob("*.json")), ids=lambda path: path.stem)
    def test_saved_files_answer_as_they_did_when_written(self, record):
        expected = json.loads(record.read_text(encoding="utf-8"))
        problem = getattr(saved_problems, record.stem.rpartition("-")[0])()
        for case, given in (("alone", None), ("with_problem", problem)):
            found = saved_problems.answers(hk.load(record.with_suffix(".nc"), given))
            for query, answers in expected[case].items():
                np.testing.assert_allclose(found[query], answers, rtol=1e-7, atol=1e-9, err_msg=query)
