"""Recordings, and the filter that answers from one."""
