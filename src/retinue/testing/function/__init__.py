"""A plain function as the orchestrator of a system test."""
