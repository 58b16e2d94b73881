"""Seeded worlds of trainers, mishaps and commands, judged by an oracle that knows the truth.

The product is driven through command lines and seen through disks, the archive's documented
layout, exit statuses and output. Only `product.py` imports it, so any release can be tried.
`python -m tests.simulation --help` says how to run, narrow and replay worlds.
"""
