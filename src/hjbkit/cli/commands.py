"""The commands. Heavy libraries load on first use, so that `--help` is instant."""

import contextlib
import dataclasses
import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import matplotlib.pyplot as plt

import hjbkit as hk
from hjbkit import gallery
from hjbkit.cli.models import find_problem
from hjbkit.errors import AccuracyError, Error, ProblemError, unknown_word
from hjbkit.runtime.progress import showing_progress
lazy from hjbkit.solution.figures import policy_parts
lazy from hjbkit.solving.verbs import default_solver

SOLVERS = {"grid": "Grid", "neural": "Neural", "residual-gradient": "ResidualGradient"}
PAPERS = ["munos1999", "wiltzer2022"]

app = typer.Typer(
    help="Continuous-time optimal control: value functions, policies and error estimates.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hjbkit {hk.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command("list")
def list_gallery() -> None:
    """List the ready problems."""
    for name in gallery.names():
        print(f"{name:<19}{gallery.summary(name)}")


@app.command()
def solve(
    model: Annotated[str, typer.Argument(help="A gallery name, or model.py[:name].")],
    out: Annotated[Path, typer.Option(help="The folder for the solution and its figures.")] = Path("results"),
    solver: Annotated[
        str | None, typer.Option(help="grid, neural or residual-gradient. By default grid, and neural above 4 states.")
    ] = None,
    dim: Annotated[int | None, typer.Option(help="The number of states, for a gallery case that takes any.")] = None,
    tol: Annotated[float | None, typer.Option(help="The largest estimated error to accept.")] = None,
    points: Annotated[int | None, typer.Option(help="For grid: the nodes on each axis.")] = None,
    seed: Annotated[int | None, typer.Option(help="For a network: the random seed.")] = None,
    seconds: Annotated[float | None, typer.Option(help="For neural: the time budget.")] = None,
    checkpoint: Annotated[Path | None, typer.Option(help="For neural: a file to keep and resume training.")] = None,
    returns: Annotated[bool, typer.Option("--returns", help="Also find the distribution of the return.")] = False,
    figures: Annotated[bool, typer.Option(help="Whether to draw figures.")] = True,
) -> None:
    """Solve a problem, print the report, and write the solution and its figures."""
    with _errors_as_messages():
        if solver is not None and solver not in SOLVERS:
            raise unknown_word("--solver", solver, SOLVERS)
        name, problem = find_problem(model, dim)
        settings = {"tol": tol, "points": points, "seed": seed, "seconds": seconds, "checkpoint": checkpoint}
        chosen = _solver(solver, problem, settings)
        _make_folder(out)
        solution, shortfall = _best_effort(f"Solving {name}", hk.solve, problem, chosen)
        print(solution.report)
        solution.save(out / f"{name}.nc")
        print(f"wrote {out / name}.nc")
        if figures:
            with showing_progress("Drawing"):
                written = _draw(solution, out, name)
            print(*(f"wrote {path}" for path in written), sep="\n")
        if returns:
            _write_returns(solution, out / f"{name}-returns", figures)
        if shortfall:
            raise shortfall


@app.command()
def reproduce(
    paper: Annotated[str, typer.Argument(help="munos1999 or wiltzer2022")],
    out: Annotated[Path, typer.Option(help="The folder in which the paper gets its own.")] = Path("results"),
    seeds: Annotated[int, typer.Option(min=1, help="How many times to repeat each training.")] = 5,
    effort: Annotated[float, typer.Option(min=1e-3, help="Scales the length of each training.")] = 1.0,
) -> None:
    """Rerun a paper's experiments, print the tables, and write them and the figures."""
    with _errors_as_messages():
        if paper not in PAPERS:
            raise unknown_word("The paper", paper, PAPERS)
        _make_folder(out / paper)
        with showing_progress(f"Reproducing {paper}"):
            tables, written = importlib.import_module(f"hjbkit.papers.{paper}").reproduce(out / paper, seeds, effort)
        print(tables, *(f"wrote {path}" for path in written), sep="\n")


def _solver(word: str | None, problem: hk.Problem, settings: dict[str, Any]) -> Any:
    kind: Any = getattr(hk, SOLVERS[word]) if word else default_solver(problem)
    given = {name: value for name, value in settings.items() if value is not None}
    for name in given.keys() - {field.name for field in dataclasses.fields(kind)}:
        raise ProblemError(f"--{name} is no setting of the solver {kind.__name__}. Leave it out, or change --solver.")
    return kind(**given)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ProblemError(f"Cannot make the folder {folder}: {error.strerror}. Choose another --out.") from error


def _draw(solution: hk.Solution, out: Path, name: str) -> list[Path]:
    plt.switch_backend("agg")
    panels = ["value", "policy", "trajectories", "residual"]
    if not policy_parts(solution):
        panels.remove("policy")
    paths = [out / f"{name}-{panel}.png" for panel in panels]
    for panel, path in zip(panels, paths, strict=True):
        _save_figure(solution.plot(panel), path)
    return paths


def _write_returns(solution: hk.Solution, stem: Path, figures: bool) -> None:
    returns, shortfall = _best_effort("Finding the return's distribution", hk.return_distribution, solution)
    returns.save(f"{stem}.nc")
    print(returns.report, f"wrote {stem}.nc", sep="\n")
    if figures:
        _save_figure(returns.plot(), Path(f"{stem}.png"))
        print(f"wrote {stem}.png")
    if shortfall:
        raise shortfall


def _best_effort(title: str, verb: Any, *arguments: Any) -> tuple[Any, AccuracyError | None]:
    """A result that is not accurate enough is still written, before its error is raised."""
    with showing_progress(title):
        try:
            return verb(*arguments), None
        except AccuracyError as error:
            return error.solution, error


def _save_figure(figure: Any, path: Path) -> None:
    figure.savefig(path, dpi=200)
    plt.close(figure)


@contextlib.contextmanager
def _errors_as_messages() -> Iterator[None]:
    def interrupt(*_: Any) -> None:
        # JAX swallows an exception that strikes while it tidies up.
        threading.Timer(0.7, os._exit, [130]).start()
        raise KeyboardInterrupt

    on_main_thread = threading.current_thread() is threading.main_thread()  # only that may handle signals
    before = on_main_thread and signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except (Error, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from error
    except KeyboardInterrupt:
        typer.echo("interrupted", err=True)
        sys.stdout.flush()
        os._exit(130)  # without waiting for a compilation to end
    finally:
        if on_main_thread:
            signal.signal(signal.SIGINT, before)
