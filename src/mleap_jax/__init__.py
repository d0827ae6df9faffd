"""Maximum-likelihood and MAP fitting for likelihoods written in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import closed_form, plot, priors
from .common import ConvergenceWarning
from .constraints import interval, ordered, positive, positive_definite, simplex, unit_interval
from .fitting.many import fit_many
from .fitting.path import fit_path
from .fitting.result import Fit
from .fitting.single import fit
from .inference.comparison import log_evidence, lr_test
from .inference.profiles import profile_interval
from .inference.resampling import bootstrap
from .inference.wald import delta, sandwich
from .model import Model
from .solvers.options import GD, LBFGS, SGD, Newton
from .verdict.status import Status
from .verification import verify

if TYPE_CHECKING:
    from .estimators.degrees import error_curve
    from .estimators.naive_bayes import NaiveBayes
    from .estimators.polynomial import PolynomialRegression

__all__ = [
    "GD",
    "LBFGS",
    "SGD",
    "ConvergenceWarning",
    "Fit",
    "Model",
    "NaiveBayes",
    "Newton",
    "PolynomialRegression",
    "Status",
    "bootstrap",
    "closed_form",
    "delta",
    "error_curve",
    "fit",
    "fit_many",
    "fit_path",
    "interval",
    "log_evidence",
    "lr_test",
    "ordered",
    "plot",
    "positive",
    "positive_definite",
    "priors",
    "profile_interval",
    "sandwich",
    "simplex",
    "unit_interval",
    "verify",
]

# Loaded on first use. The classes import scikit-learn, which takes as long as JAX does.
_ESTIMATORS = {
    "NaiveBayes": "naive_bayes",
    "PolynomialRegression": "polynomial",
    "error_curve": "degrees",
}


def __getattr__(name: str) -> Any:
    if name not in _ESTIMATORS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".estimators.{_ESTIMATORS[name]}", __name__), name)
