"""Prefect: its server, a worker, and what flows are made of."""
