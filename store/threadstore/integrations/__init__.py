"""Adapters for other frameworks, one module or package each.

A framework's adapter requires its optional dependency, so this package imports none of them.
"""
