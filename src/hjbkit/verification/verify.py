"""`verify`: whether a solution is the value function, without knowing the answer."""

from dataclasses import dataclass, field

import jax
import numpy as np

from hjbkit.dynamics.events import Event, has_failed
from hjbkit.errors import ProblemError
from hjbkit.model.concavity import with_fastest_search
from hjbkit.model.model import Model
from hjbkit.model.probing import describe
from hjbkit.model.space import State
from hjbkit.problem.arguments import as_count, as_positive
from hjbkit.runtime.progress import log
from hjbkit.runtime.threads import long_call, on_all_cores
from hjbkit.solution.solution import Solution
from hjbkit.verification.earnings import GROUP, Outcome, Trial, time_scale_of
from hjbkit.verification.sample import Sample

TOLERANCE = 0.05
PATHS = 4
MOST_BATCHES = 16


@dataclass(frozen=True)
class Verdict:
    """Gaps are means over the window, divided by the value's range, as `report.error` is."""

    ok: bool
    gap: float
    """At each start, the larger of the two gaps below."""
    earned_gap: float
    """Between the value and what its policy earns."""
    excess: float
    """The mean by which the value promises more than its policy earns, in the value's own units."""
    inequality_gap: float
    """By how much holding some other control beats the value."""
    worst: np.ndarray
    """The state with the largest gap, (d,)."""
    worst_regime: int
    worst_gap: float
    failed_share: float
    """Of the starts, from which the policy breaks a constraint or leaves the model's domain."""
    endless_gain: bool
    """Whether, with no discount, the policy went on gaining for as long as it was followed."""
    explanation: str
    starts: State = field(repr=False)
    gaps: np.ndarray = field(repr=False)
    """At each start, in the value's own units."""

    def __str__(self) -> str:
        return f"{'passed' if self.ok else 'FAILED'} with a gap of {self.gap:.2g}; {self.explanation}"

    def __bool__(self) -> bool:
        return self.ok


@long_call
def verify(solution: Solution, *, tol: float = TOLERANCE, seed: int = 0) -> Verdict:
    """Hold the value against what its policy earns, and against the viscosity inequalities.

    A false solution of the HJB equation either promises more than any policy earns, or is beaten by holding
    some control across a kink. The value of a given policy is only held against what that earns.
    """
    if not isinstance(solution, Solution):
        raise ProblemError(
            f"`verify` takes a Solution, not a {type(solution).__name__}. Wrap a function of your own with "
            "hk.Solution.from_function(problem, value)."
        )
    model = solution.require_problem("verify").model
    tol = as_positive("`tol`", tol)
    seed = as_count("`seed`", seed, 0)
    model = with_fastest_search(model)
    found = solution.representation
    return judge(Trial(model, found, time_scale_of(model, found)), solution.evaluated, tol, seed)


def rehearse(trial: Trial, evaluated: bool) -> None:
    """Compile what `judge` will need."""
    starts, _, spread, *_ = Sample.of(trial.model, trial.found)
    key = jax.random.key(0)
    trial.earn(_batches_of(trial.model, starts)[0], spread, key, hopeless=np.inf)
    if not evaluated:
        trial.probe(starts, key)


def judge(trial: Trial, evaluated: bool, tol: float, seed: int) -> Verdict:
    model = trial.model
    key = jax.random.key(seed)
    starts, value, spread, doomed, doomed_share = sample = Sample.of(model, trial.found)
    outcome = _earnings(trial, starts, value, spread, key)
    failed = has_failed(outcome.event).any(axis=1)
    spread = sample.credible_spread(trial, outcome)
    shortfall = value - outcome.earned.mean(axis=1)
    noise = _standard_error(outcome.earned)
    # Sampling noise widens every gap. It is taken out, but never trusted to explain more than half.
    trust = np.sqrt(max(0.25, 1 - np.mean(noise**2) / (np.mean(shortfall**2) + 1e-300)))
    # One wild path, as heavy tails bring, must not fail a solution.
    proven = np.maximum(np.abs(shortfall) - 2 * noise, 0) + TOLERANCE * spread
    unearned = np.nan_to_num(np.minimum(np.abs(shortfall), proven) * trust, nan=spread, posinf=spread)
    unearned[failed] = spread
    beaten = np.zeros_like(value) if evaluated else (_best_other_plan(trial, starts, key) - value).clip(0)
    gaps = np.maximum(unearned, beaten)
    worst = int(gaps.argmax())
    gap = float(gaps.mean() / spread)
    saved_share = 0.0
    explanation = _explain(model, starts, outcome, value, beaten[worst] * (beaten[worst] > unearned[worst]), worst)
    if doomed_share and not evaluated:
        saved_share = float(doomed_share * np.mean(_best_other_plan(trial, doomed, key) > -np.inf))
        if saved_share > gap:
            explanation = f"on {saved_share:.0%} of the window the value is infinite, though some plan is feasible"
    gap += saved_share
    lasting = (outcome.weight == 1) & (outcome.state.t > 2 * trial.settled * trial.tempo.time_scale)
    return Verdict(
        ok=gap <= tol,
        gap=gap,
        earned_gap=float(unearned.mean() / spread),
        excess=float(shortfall.mean()),
        inequality_gap=float(beaten.mean() / spread) + saved_share,
        worst=np.asarray(model.space.to_user(starts.y[:, [worst]]))[:, 0],
        worst_regime=int(starts.regime[worst]),
        worst_gap=float(gaps[worst] / spread),
        failed_share=float(failed.mean()),
        endless_gain=bool(np.mean(lasting & (outcome.earned > value[:, None] + spread)) > 0.05),
        explanation=explanation,
        starts=starts,
        gaps=gaps,
    )


def _best_other_plan(trial: Trial, starts: State, key: jax.Array) -> np.ndarray:
    """What it surely earns, from each start."""
    returns = trial.probe(starts, key)
    known = np.isfinite(returns).all(axis=-1)
    returns = np.where(known[..., None], returns, 0)
    return np.where(known, returns.mean(axis=-1) - 4 * _standard_error(returns), -np.inf).max(axis=0)


def _earnings(trial: Trial, starts: State, value: np.ndarray, spread: float, key: jax.Array) -> Outcome:
    """Outcomes (starts, paths), with more paths for as long as their noise hides the gap."""
    groups = _batches_of(trial.model, starts)
    if not trial.model.traits.random:
        parts = on_all_cores(lambda group: trial.earn(group, spread, key), groups)
        return jax.tree.map(lambda *fields: np.concatenate(fields, axis=-1)[..., None], *parts)
    batches: list[Outcome] = []
    while True:
        log.info("verifying, with %d paths so far", len(batches) * len(groups[0].t))
        numbers = range(len(batches), max(2, 2 * len(batches)))
        batches += on_all_cores(lambda k: trial.earn(groups[0], spread, jax.random.fold_in(key, k)), numbers)
        outcome = jax.tree.map(
            lambda *parts: np.concatenate([p.reshape(*p.shape[:-1], -1, PATHS) for p in parts], axis=-1), *batches
        )
        noise = _standard_error(outcome.earned).mean()
        gap = np.abs(value - outcome.earned.mean(axis=1)).mean()
        if len(batches) >= MOST_BATCHES or not noise > max(0.7 * gap, 0.005 * spread):
            return outcome


def _batches_of(model: Model, starts: State) -> list[State]:
    if model.traits.random:
        return [starts.take(np.arange(len(starts.t)).repeat(PATHS))]
    return [starts.take(slice(k, k + GROUP)) for k in range(0, len(starts.t), GROUP)]


def _standard_error(samples: np.ndarray) -> np.ndarray:
    return samples.std(axis=-1) / np.sqrt(max(samples.shape[-1] - 1, 1))


def _explain(model: Model, starts: State, outcome: Outcome, value: np.ndarray, beaten: float, lane: int) -> str:
    sign = float(model.sign)
    events = outcome.event[lane]
    where = describe(model, starts, lane) if model.space.dim <= 6 else "the state `.worst`"
    if has_failed(events).any():
        path = has_failed(events).argmax()
        fault = "meets an undefined model" if events[path] == Event.UNDEFINED else "breaks a constraint"
        found = f"its policy {fault} near {model.space.describe(outcome.state.y[:, lane, path]):.120}"
    elif beaten:
        found = f"another plan gets {sign * (value[lane] + beaten):.6g}"
    else:
        found = f"its policy gets {sign * outcome.earned[lane].mean():.6g}"
    return f"at worst, at {where}, the value is {sign * value[lane]:.6g} and {found}"
