"""Graphs of agents and functions."""
