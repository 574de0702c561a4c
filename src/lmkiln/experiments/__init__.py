"""Runs as experiments: the journal, sweeps, forecasts, sizing and scaling laws."""
