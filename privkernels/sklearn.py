"""scikit-learn estimators with differential privacy."""

from .integrations.sklearn import PrivateClassifier, PrivateRegressor

__all__ = ["PrivateClassifier", "PrivateRegressor"]
