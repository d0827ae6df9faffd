"""The verdict, and the words for it."""

from enum import Enum, StrEnum
from typing import NamedTuple

from ..common import Floats, Indices


class Status(StrEnum):
    UNBOUNDED = "unbounded"
    NOT_CONVERGED = "not_converged"
    NOT_IDENTIFIED = "not_identified"
    BOUNDARY = "boundary"
    CONVERGED = "converged"

    @property
    def proper(self) -> bool:
        return self in (Status.CONVERGED, Status.BOUNDARY)


class Cause(Enum):
    """A status with its explanation, into which go the flagged `names` and the `distance`."""

    MINIMUM = (
        Status.CONVERGED,
        "Converged to a local minimum.",
    )
    AT_LIMIT = (
        Status.BOUNDARY,
        "The optimum is at a limit of the constraint on {names}, where no standard error exists; "
        "the others are computed with it held there. A simpler model may fit as well.",
    )
    FLAT = (
        Status.NOT_IDENTIFIED,
        "The data do not determine {names}: the loss is flat along some combination of them. Drop "
        "a redundant column or parameter, hold one with `fixed=`, or add a prior.",
    )
    ESCAPES = (
        Status.UNBOUNDED,
        "There is no finite optimum: the loss keeps falling as {names} goes to infinity, as it "
        "does with separated classes or a group with no events. Add a prior, or drop or merge the "
        "terms responsible.",
    )
    COLLAPSES = (
        Status.UNBOUNDED,
        "The loss falls without limit as {names} approaches the end of its range, as it does when "
        "a variance collapses onto data that are fitted exactly. Add a prior, hold it with "
        "`fixed=`, or try `starts=`. If `nll` returns the log-likelihood, change its sign.",
    )
    RUNS_AWAY = (
        Status.UNBOUNDED,
        "The loss falls without limit along {names}. If `nll` returns the log-likelihood, change "
        "its sign. Otherwise check that the density is normalised and that each parameter has its "
        "constraint.",
    )
    SHORT = (
        Status.NOT_CONVERGED,
        "The solver stalled {distance} short of an optimum. Try another start or `starts=`, and "
        "check that `nll` is smooth and numerically stable there.",
    )
    OUT_OF_STEPS = (
        Status.NOT_CONVERGED,
        "The solver ran out of steps {distance} short of an optimum. Allow more steps or epochs, "
        "change the step size, or use the default solver.",
    )
    BLEW_UP = (
        Status.NOT_CONVERGED,
        "The step size is too large: the loss blew up, and the last finite parameters are "
        "returned. The loss is a sum over rows, so use a smaller learning rate, or leave out the "
        "optimizer to have one chosen.",
    )
    SADDLE = (
        Status.NOT_CONVERGED,
        "This is a saddle point, not a minimum. Try a less symmetric start, or `starts=`.",
    )
    KINK = (
        Status.NOT_CONVERGED,
        "The loss has a kink here that is not handled, so optimality cannot be confirmed. Only "
        "separable |θ| terms in the prior are handled, not fused or group penalties or a quantile "
        "loss. Smooth the kink, for example with sqrt(r² + ε²).",
    )
    WRONG_DERIVATIVES = (
        Status.NOT_CONVERGED,
        "The gradient or Hessian disagrees with the loss itself. Check any custom gradient or "
        "`stop_gradient` in the model; `ml.verify` shows the difference.",
    )
    EDGE = (
        Status.NOT_CONVERGED,
        "The solver stopped at the edge of a region where the loss or its derivatives are not "
        "finite. Give each parameter its constraint, and use stable forms such as "
        "`jnp.logaddexp`, which also lets separated data be recognised.",
    )
    IMPRECISE = (
        Status.NOT_CONVERGED,
        "float32 cannot confirm this answer: its rounding error is too large beside the standard "
        "errors. Use dtype='float64', or centre and scale the data.",
    )

    def __init__(self, status: Status, explanation: str) -> None:
        self.status, self.explanation = status, explanation


class Restart(NamedTuple):
    """Where, and in which basis, Newton's method could do better."""

    x: Floats
    basis: Floats | None = None
    noise: float = 0.0


class Verdict(NamedTuple):
    cause: Cause
    x: Floats  # as given, unless moved to rest beside a limit
    value: float
    distance: float = float("inf")  # left to go, in standard errors
    factor: Floats | None = None  # the covariance of x is factor @ factor.T
    undetermined: Floats | None = None  # directions along which there is no standard error
    blamed: Floats | None = None  # directions that the cause is about
    held: Indices | None = None  # entries at a limit
    restart: Restart | None = None
    curved: bool = False  # a flat direction bends, so a nudge along it might lead lower
    matrix_free: bool = False
    margin: float = 0.0  # a difference in the loss that is more than rounding error
    unstable: tuple[Floats, ...] = ()  # directions in which rounding error takes over

    @property
    def status(self) -> Status:
        return self.cause.status
