"""Tools for the files of one folder, and a shell in it."""

from retinue.tools.workspace.workspace import MANY_USERS as MANY_USERS
from retinue.tools.workspace.workspace import Workspace as Workspace
from retinue.tools.workspace.workspace import has_one_folder as has_one_folder
from retinue.tools.workspace.workspace import one_folder as one_folder
from retinue.tools.workspace.workspace import workspaces_of as workspaces_of
