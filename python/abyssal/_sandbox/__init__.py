"""Runs a model's template or a client's schema in a process of its own.

Jinja's sandbox keeps a template from Python's internals, but not from looping for ever or from
filling memory, which one expression such as `9 ** (9 ** 99)` can do. So can a schema's pattern.
The kernel can limit both. All modules but `pool` run as scripts, without the rest of the package.
"""
