"""Runs clients against a store while faults strike, records what they were told, and checks it.

records.py is what gets recorded, clients.py does the work, faults.py does the harm, campaign.py
runs the two together, and checker.py compares the records with what the store holds in the end.
archiving.py is a single kill, for the reference model and the crossing campaign.
"""
