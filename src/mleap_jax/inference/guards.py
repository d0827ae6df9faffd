"""What a fit must be before anything is inferred from it."""

from collections.abc import Sequence

from ..common import Mask, listing
from ..fitting.result import Fit
from ..verdict.status import Status


def require_fit(fit: Fit, what: str) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(f"`{what}` takes the result of ml.fit, not {type(fit).__name__}.")


def require_converged(fit: Fit, what: str) -> None:
    require_fit(fit, what)
    if not fit._is_optimum:
        raise ValueError(
            f"`{what}` needs a converged fit, but this one is {fit.status}. {fit.message}"
        )


def require_estimates(fit: Fit, what: str) -> None:
    """A fit with no unique optimum will do, if it has errors for what the data determine."""
    if not isinstance(fit, Fit) or fit.status is Status.NOT_CONVERGED:
        require_converged(fit, what)
    covariance = fit._solution.covariance
    nothing = (
        covariance.estimability is None and covariance.missing[~fit._solution.layout.fixed].all()
    )
    if nothing and not fit._has_estimates:
        require_converged(fit, what)


def inestimable(fit: Fit) -> Mask:
    """The entries whose values are arbitrary, as those on a limit or a kink are not."""
    return fit._solution.unexplained & (not fit._has_estimates)


def labels_of(fit: Fit, names: Sequence[str]) -> str:
    """For a message."""
    labels = dict(zip(fit.names, fit.labels))
    return listing([labels.get(name, name) for name in names])
