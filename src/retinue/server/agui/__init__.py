"""AG-UI. A thread is a session, and a pause is an interrupt."""
