"""The commands. Heavy libraries load inside them, so that `--help` is instant."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import hjbkit as hk
from hjbkit import gallery
from hjbkit.cli.models import find_problem
from hjbkit.errors import AccuracyError, Error, ProblemError, unknown_word

app = typer.Typer(
    help="Continuous-time optimal control: value functions, policies and error estimates.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.command("list")
def list_gallery() -> None:
    """List the ready problems."""
    for name in gallery.names():
        print(f"{name:<19}{gallery.summary(name)}")


@app.command()
def solve(
    model: Annotated[str, typer.Argument(help="A gallery name, or model.py[:name].")],
    out: Annotated[Path, typer.Option(help="The folder for the solution and its figures.")] = Path("results"),
    solver: Annotated[str, typer.Option(help="Which solver to use.")] = "grid",
    tol: Annotated[float | None, typer.Option(help="Refine until the estimated error is this small.")] = None,
    points: Annotated[int | None, typer.Option(help="Use this many nodes on each axis.")] = None,
    figures: Annotated[bool, typer.Option(help="Whether to draw figures.")] = True,
) -> None:
    """Solve a problem, print the report, and write the solution and its figures."""
    with _errors_as_messages():
        if solver != "grid":
            raise unknown_word("--solver", solver, ["grid"])
        name, problem = find_problem(model)
        grid, shortfall = hk.Grid(tol=tol, points=points), None
        try:
            out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ProblemError(
                f"Cannot make the folder {out}: {error.strerror}. Choose another --out."
            ) from error
        with _progress(f"Solving {name}"):
            try:
                solution = hk.solve(problem, grid)
            except AccuracyError as error:
                solution, shortfall = error.solution, error
        print(solution.report)
        solution.save(out / f"{name}.nc")
        print(f"wrote {out / name}.nc")
        if figures:
            with _progress("Drawing"):
                written = _draw(solution, out, name)
            print(*(f"wrote {path}" for path in written), sep="\n")
        if shortfall:
            raise shortfall


def _draw(solution: "hk.Solution", out: Path, name: str) -> list[Path]:
    import matplotlib.pyplot as plt

    from hjbkit.solution.figures import policy_parts

    plt.switch_backend("agg")
    panels = ["value", "policy", "trajectories", "residual"]
    if not policy_parts(solution):
        panels.remove("policy")
    paths = [out / f"{name}-{panel}.png" for panel in panels]
    for panel, path in zip(panels, paths, strict=True):
        figure = solution.plot(panel)
        figure.savefig(path, dpi=200)
        plt.close(figure)
    return paths


@contextlib.contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except (Error, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from error


@contextlib.contextmanager
def _progress(title: str) -> Iterator[None]:
    """On a terminal, shows the time so far and the solver's latest log message."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(title, total=None)

        class Show(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                progress.update(task, description=f"{title}: {record.getMessage()}")

        log, handler = logging.getLogger("hjbkit"), Show()
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        try:
            yield
        finally:
            log.removeHandler(handler)
