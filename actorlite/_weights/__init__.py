"""Carries whole versions of a model from a trainer to its readers, through weight channels."""
