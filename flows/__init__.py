"""Prefect flows. `lmkiln schedule` serves them."""
