"""The Studio: its page, and the private routes that only that page uses."""
