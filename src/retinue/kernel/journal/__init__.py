"""The records of a session: how they are stored, and how they are read."""
