"""Tools for the files of one folder, and a shell in it."""

from retinue.tools.workspace.workspace import Workspace as Workspace
