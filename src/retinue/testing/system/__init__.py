"""A system test: an orchestrator run against personas and a recording, and judged."""
