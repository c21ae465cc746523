"""Three solvers for a linear head's code: a classifier, and a regressor for each box value.

docs/linear.md derives the equations.
"""

from . import prototype, ridge, sgd  # noqa: F401
