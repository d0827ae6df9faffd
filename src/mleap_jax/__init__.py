"""Maximum-likelihood and MAP fitting for likelihoods written in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import migrations, priors
from .common import ConvergenceWarning, DataWarning
from .constraints import interval, ordered, positive, positive_definite, simplex, unit_interval
from .fitting.result import Fit
from .fitting.single import fit
from .model import Latent, Model
from .rules import at_least, at_most, equal
from .solvers.options import GD, LBFGS, SGD, Newton
from .verdict.status import Status

if TYPE_CHECKING:
    from . import closed_form, plot
    from .estimators.degrees import error_curve
    from .estimators.naive_bayes import NaiveBayes
    from .estimators.polynomial import PolynomialRegression
    from .fields import gmrf
    from .fitting.argmin import argmin
    from .fitting.many import fit_many
    from .fitting.path import fit_path
    from .fitting.storage.loading import load
    from .inference.comparison import compare, log_evidence, lr_test
    from .inference.grids import profile
    from .inference.leave_out import loo
    from .inference.posterior.result import posterior
    from .inference.predictions import predict
    from .inference.predictive.result import predictive
    from .inference.profiles import profile_interval
    from .inference.resampling import bootstrap
    from .inference.sandwich import sandwich
    from .inference.wald import delta, wald_test
    from .splines import spline
    from .verification import verify

__all__ = [
    "GD",
    "LBFGS",
    "SGD",
    "ConvergenceWarning",
    "DataWarning",
    "Fit",
    "Latent",
    "Model",
    "NaiveBayes",
    "Newton",
    "PolynomialRegression",
    "Status",
    "argmin",
    "at_least",
    "at_most",
    "bootstrap",
    "closed_form",
    "compare",
    "delta",
    "equal",
    "error_curve",
    "fit",
    "fit_many",
    "fit_path",
    "gmrf",
    "interval",
    "load",
    "log_evidence",
    "loo",
    "lr_test",
    "ordered",
    "plot",
    "positive",
    "positive_definite",
    "posterior",
    "predict",
    "predictive",
    "priors",
    "profile",
    "profile_interval",
    "sandwich",
    "simplex",
    "spline",
    "unit_interval",
    "verify",
    "wald_test",
]

# What a plain fit does not need is imported on first use, from these modules.
_MODULES = "closed_form", "plot"
_HOMES = {
    "NaiveBayes": "estimators.naive_bayes",
    "PolynomialRegression": "estimators.polynomial",
    "argmin": "fitting.argmin",
    "bootstrap": "inference.resampling",
    "compare": "inference.comparison",
    "delta": "inference.wald",
    "error_curve": "estimators.degrees",
    "fit_many": "fitting.many",
    "fit_path": "fitting.path",
    "gmrf": "fields",
    "load": "fitting.storage.loading",
    "log_evidence": "inference.comparison",
    "loo": "inference.leave_out",
    "lr_test": "inference.comparison",
    "posterior": "inference.posterior.result",
    "predict": "inference.predictions",
    "predictive": "inference.predictive.result",
    "profile": "inference.grids",
    "profile_interval": "inference.profiles",
    "sandwich": "inference.sandwich",
    "spline": "splines",
    "verify": "verification",
    "wald_test": "inference.wald",
}


migrations.stand_in_for_modules()


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f".{name}", __name__)
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
