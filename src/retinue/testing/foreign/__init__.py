"""Crews that are written in other frameworks, seen through their model calls and their tools."""
