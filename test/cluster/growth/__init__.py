"""The cost of each public routine and view, in a store and in one that is ten times as large.

store.py builds the stores, cases.py says what each job may grow with, and cost.py measures.
"""
