"""The Studio: its page, and the private routes that only that page uses."""

from retinue.server.studio.api import routes as routes
