"""The verdict: what was found, the one order in which findings count, and the words for each."""

from collections.abc import Mapping
from enum import Enum, StrEnum
from typing import NamedTuple

from ..common import Floats, Indices, Mask
from ..constraints import Exit
from ..curvature.interface import Interior
from ..curvature.undetermined import Undetermined


class Status(StrEnum):
    UNBOUNDED = "unbounded"
    NOT_CONVERGED = "not_converged"
    NOT_IDENTIFIED = "not_identified"
    APPROXIMATE = "approximate"
    BOUNDARY = "boundary"
    CONVERGED = "converged"
    STOPPED = "stopped"

    @property
    def proper(self) -> bool:
        return self in (Status.CONVERGED, Status.BOUNDARY)


class Cause(Enum):
    """A finding, with its status and its explanation. Of several, the first listed decides.

    No optimum at all comes first. Then comes whatever shows that this point is not the bottom,
    since the checks that follow assume that it is.
    """

    BLEW_UP = (
        Status.NOT_CONVERGED,
        "The step size is too large: the loss blew up, and the last finite parameters are "
        "returned, or with `patience` the best. The loss is a sum over rows, so use a smaller "
        "learning rate, or leave out the optimizer to have one chosen.",
    )
    STOPPED = (
        Status.STOPPED,
        "Training stopped {account}. This is not shown to be an optimum, so there are no standard "
        "errors.",
    )
    NO_MODE = (
        Status.UNBOUNDED,
        "The integrand has no mode in the latent {names}, or one with no curvature, so it cannot "
        "be integrated. That happens under a flat density when classes are separated or a group "
        "has no events. Give them a proper density, and check the signs of `log_density` and "
        "`nll`.",
    )
    INNER_FLAT = (
        Status.NOT_IDENTIFIED,
        "The Hessian in the latent variables is singular, and not positive definite: nothing "
        "determines {names}, so the integral does not exist. Drop a redundant column or an empty "
        "level, give them a proper density, or centre columns that are nearly collinear.",
    )
    INNER_SADDLE = (
        Status.NOT_CONVERGED,
        "The Hessian in the latent variables is not positive definite: {names} lies between "
        "modes, where Laplace's approximation does not exist. Another start for them may find a "
        "mode, but the approximation would leave out the others.",
    )
    INNER_STALLED = (
        Status.NOT_CONVERGED,
        "No mode was found in the latent {names}. Laplace's approximation needs `nll` and "
        "`log_density` to be smooth in them, with no kink such as `abs` and no edge to their "
        "support. If they are, start nearer the data.",
    )
    INNER_EDGE = (
        Status.NOT_CONVERGED,
        "The solver stopped where the latent {names} ceases to have a mode with a positive "
        "definite Hessian, and Laplace's approximation breaks down. Try another start, a prior, or "
        "a model in which the latent variables are closer to Normal.",
    )
    RUNS_AWAY = (
        Status.UNBOUNDED,
        "The loss falls without limit along {names}. If `nll` returns the log-likelihood, change "
        "its sign. Otherwise check that the density is normalised and that each parameter has its "
        "constraint.",
    )
    COLLAPSES = (
        Status.UNBOUNDED,
        "The loss falls without limit as {names} approaches the end of its range, as it does when "
        "a variance collapses onto data that are fitted exactly, or a threshold meets a row where "
        "the density is infinite. Add a prior, hold it with `fixed=`, or try `starts=`. If `nll` "
        "returns the log-likelihood, change its sign.",
    )
    POLE = (
        Status.UNBOUNDED,
        "The prior's density is infinite where {names} is zero, as the horseshoe's is, so the "
        "posterior has no mode. Use a prior with a finite peak, such as a logarithmic penalty "
        "log(1 + |θ|/ε), or hold it at zero with `fixed=`.",
    )
    RECEDES = (
        Status.UNBOUNDED,
        "There is no finite optimum: the loss keeps falling as {names} go to their limits "
        "together, where the model turns into a simpler one. Fit that one, hold a parameter with "
        "`fixed=`, or add a prior.",
    )
    EDGE = (
        Status.NOT_CONVERGED,
        "The solver stopped at the edge of a region where the loss or its derivatives are not "
        "finite. Give each parameter its constraint, state any other limit in `subject_to`, and "
        "use stable forms such as `jnp.logaddexp`, which also lets separated data be recognised.",
    )
    IMPRECISE = (
        Status.NOT_CONVERGED,
        "float32 cannot confirm this answer: its rounding error is too large beside the standard "
        "errors. Use dtype='float64', or centre and scale the data.",
    )
    ROUNDED = (
        Status.NOT_CONVERGED,
        "The covariance {names} is so nearly singular that rounding error hides the optimum. "
        "Centre the covariates that have random slopes.",
    )
    KINK = (
        Status.NOT_CONVERGED,
        "The loss has a kink or a jump here that is not handled, so optimality cannot be "
        "confirmed. Write a kink with `jnp.abs`, `jnp.maximum`, `jnp.linalg.norm` or a `jnp.where` "
        "whose branches meet, outside any `while_loop` or custom derivative. Smooth any other, for "
        "example with sqrt(r² + ε²).",
    )
    ZIGZAG = (
        Status.NOT_CONVERGED,
        "Gradient steps zigzag across the kinks and edges of the loss, and stopped {distance} "
        "short of an optimum. The default solver lands on them exactly.",
    )
    WRONG_DERIVATIVES = (
        Status.NOT_CONVERGED,
        "The gradient or Hessian disagrees with the loss itself. Check any custom gradient or "
        "`stop_gradient` in the model; `ml.verify` shows the difference.",
    )
    SADDLE = (
        Status.NOT_CONVERGED,
        "This is a saddle point, not a minimum. Try a less symmetric start, or `starts=`.",
    )
    OUT_OF_STEPS = (
        Status.NOT_CONVERGED,
        "The solver ran out of steps {distance} short of an optimum. Allow more steps or epochs, "
        "change the step size, or use the default solver.",
    )
    SHORT = (
        Status.NOT_CONVERGED,
        "The solver stalled {distance} short of an optimum. Try another start or `starts=`, and "
        "check that `nll` is smooth and numerically stable there.",
    )
    STEPS = (
        Status.NOT_CONVERGED,
        "The loss is a step function of {names}: it jumps, and has no slope for a solver to "
        "follow. Hold it with `fixed=` at each candidate value and compare the losses, or smooth "
        "the step, for example with `jax.nn.sigmoid`.",
    )
    ESCAPES = (
        Status.UNBOUNDED,
        "There is no finite optimum: the loss keeps falling as {names} goes to infinity, as it "
        "does with separated classes or a group with no events. Add a prior, or drop or merge the "
        "terms responsible.",
    )
    FLAT = (
        Status.NOT_IDENTIFIED,
        "The data do not determine {names}: the loss is flat along some combination of them. Drop "
        "a redundant column or parameter, hold one with `fixed=`, or add a prior.",
    )
    INTERVAL = (
        Status.NOT_IDENTIFIED,
        "There is a whole interval of optima in {names}{ends}, as there is for the median of an "
        "even number of values: the loss is flat between kinks. The estimate is in its middle.",
    )
    UNDETERMINED = (
        Status.NOT_IDENTIFIED,
        "Nothing determines {names}: `nll` and `log_density` are both flat along some combination "
        "of them, which is left out of the integral. Drop a redundant column or an empty level, "
        "or hold an intrinsic field's sum at zero with `ml.equal`.",
    )
    APPROXIMATE = (
        Status.APPROXIMATE,
        "The latent variables could not be integrated out closely enough. Sampling them shows that "
        "the exact integral would shift the estimates by about {size:.2g} standard errors, with "
        "{names}. The estimates and errors are the approximation's. It improves with more data "
        "for each latent variable, and with coefficients that are not latent.",
    )
    AT_WALL = (
        Status.BOUNDARY,
        "The optimum is at the edge of the support in {names}. Standard errors are computed with "
        "it held there, and what the edge sets has none.",
    )
    AT_RULE = (
        Status.BOUNDARY,
        "The optimum is on the boundary that `subject_to` sets for {names}. Standard errors are "
        "computed with it held there, and `fit.multipliers` says what each inequality costs.",
    )
    AT_LIMIT = (
        Status.BOUNDARY,
        "The optimum is at a limit of the constraint on {names}, where no standard error exists; "
        "the others are computed with it held there. A simpler model may fit as well.",
    )
    MINIMUM = (
        Status.CONVERGED,
        "Converged to a local minimum.",
    )

    def __init__(self, status: Status, explanation: str) -> None:
        self.status = status
        self.explanation = explanation


_PRECEDENCE = {cause: place for place, cause in enumerate(Cause)}

# Each with the directions that it is about, as columns, if it is about any.
Findings = Mapping[Cause, Floats | None]


class Restart(NamedTuple):
    """Where, and in which directions, Newton's method could do better."""

    x: Floats
    basis: Floats | None = None
    noise: float = 0.0
    free: Mask | None = None  # the coordinates that may move, where no basis covers them


class BlockRoots(NamedTuple):
    """A block's rows of `root`, times their transpose, are its covariance given the rest."""

    root: Floats  # with a column for each place in a block
    of_coordinate: Indices


class Surface(NamedTuple):
    """What the atoms that hold a point mean for each of x's coordinates."""

    still: Mask  # they hold it constant
    on_kinks: Mask  # kinks in the rows bear on it, or confine it to an interval
    binding: Mask  # an inequality that binds reads it
    multipliers: Floats  # of the rules
    restrictions: int  # the rank of the equalities
    ends: Floats | None = None  # of an interval of optima, as two rows, if it is a line


class Verdict(NamedTuple):
    """The evidence about one point."""

    x: Floats  # as given, unless moved to rest beside a limit
    value: float
    findings: Findings
    distance: float = float("inf")  # left to go, in standard errors
    # The covariance of x is factor @ factor.T, plus that within blocks or that of an interior.
    factor: Floats | None = None
    local: BlockRoots | None = None
    interior: Interior | None = None
    solvable: Mask | None = None  # with no factor, the coordinates among which H can be inverted
    undetermined: Undetermined | None = None
    held: Indices | None = None  # the user's entries that are at a limit
    limits: tuple[Exit, ...] = ()  # the ways out on which they are
    restart: Restart | None = None
    curved: bool = False  # a flat direction bends, so a nudge along it might lead lower
    complete: bool = True  # no check was skipped
    margin: float = 0.0  # a difference in the loss that is more than rounding error
    unstable: tuple[Exit, ...] = ()  # along these, rounding error takes over
    surface: Surface | None = None

    @property
    def cause(self) -> Cause:
        return min(self.findings, key=_PRECEDENCE.__getitem__, default=Cause.MINIMUM)

    @property
    def status(self) -> Status:
        return self.cause.status

    def also(self, cause: Cause, directions: Floats | None = None) -> "Verdict":
        return self._replace(findings={**self.findings, cause: directions})
