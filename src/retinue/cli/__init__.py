"""The `retinue` command. Modules that need rich are imported late, so that it starts quickly."""

from retinue.cli.app import main as main
