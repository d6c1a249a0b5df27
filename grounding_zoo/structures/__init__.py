"""The types that readers, models and metrics share."""
