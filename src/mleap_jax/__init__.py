"""Maximum-likelihood and MAP fitting for likelihoods written in JAX."""

from . import closed_form, priors
from .common import ConvergenceWarning
from .constraints import interval, ordered, positive, positive_definite, simplex, unit_interval
from .fitting.result import Fit
from .fitting.single import fit
from .model import Model
from .solvers.options import GD, LBFGS, SGD, Newton
from .verdict.status import Status
from .verification import verify
