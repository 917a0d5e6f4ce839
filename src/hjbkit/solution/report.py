"""How a solution was found, and how far it can be trusted."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Report:
    method: str
    size: int
    """The number of nodes, padding included, or of a network's weights."""
    seconds: float
    error: float
    """The estimated mean absolute error of the value over the window, divided by the value's range."""
    points: tuple[int, ...] = ()
    """Nodes on each axis of the window."""
    order: float | None = None
    """The order of convergence that was measured on the last four grids."""
    truncation: float = 0.0
    """The part of `error` that is due to cutting off open faces."""
    infinite_share: float = 0.0
    """The share of the window in which the value is infinite."""
    undecided_share: float = 0.0
    """The share on which that is in doubt: the last two grids disagree, or no evidence backs it."""
    verified: bool | None = None
    """Whether a network passed `verify`."""
    measure: str = "the value's range"
    """What `error` is divided by."""
    advice: str = ""
    """What to try, if the error is large."""
    traits: str = ""
    """The facts about the model from which a grid's scheme was chosen."""

    @classmethod
    def restore(cls, fields: Any) -> Report:
        unknown = {name: float("inf") for name in ("error", "truncation") if fields[name] is None}
        return cls(**fields | unknown | {"points": tuple(fields["points"])})

    def __str__(self) -> str:
        rows = {"method": self.method}
        if self.points:
            rows["size"] = f"{' x '.join(map(str, self.points))} in the window, {self.size:,} nodes in all"
        elif self.size:
            rows["size"] = f"{self.size:,} weights"
        rows["seconds"] = f"{self.seconds:.2f}"
        rows["estimated error"] = f"{self.error:.1e} of {self.measure}" if self.error < float("inf") else "unknown"
        if self.verified is not None:
            rows["verification"] = "passed" if self.verified else "FAILED: this is not the value function"
        if self.truncation > self.error / 100:
            rows["from open faces"] = f"{self.truncation:.1e}"
        if self.order is not None:
            rows["measured order"] = f"{self.order:.1f}"
        if self.infinite_share or self.undecided_share:
            rows["infinite value"] = (
                f"on {self.infinite_share:.1%} of the window, give or take {self.undecided_share:.1%}"
            )
        if self.advice:
            rows["advice"] = self.advice
        return "\n".join(f"{name:<17}{text}" for name, text in rows.items())
