"""The verbs: how each is run, recorded and replayed."""
