"""A memory budget for the gradient of a whole function."""

from jaxext.budgets._decorator import checkpoint
from jaxext.budgets._report import remat_report
