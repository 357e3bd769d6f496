"""Backtests and evaluations: what a change does, before it ships."""
