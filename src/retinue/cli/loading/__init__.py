"""From names on the command line to agents and text."""
