"""Small systems with one planted mistake each. A file has `broken`, and its twin `mended`."""
