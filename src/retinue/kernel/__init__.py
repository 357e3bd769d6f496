"""The one mechanism under every pattern. It knows no provider, database or pattern.

To read it, start at `context` (the verbs), then `frame` (how a verb is recorded and replayed).
"""
