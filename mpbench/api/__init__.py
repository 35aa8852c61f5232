"""`run`, `explain`, `search` and `accumulators` as functions, which the commands call too.

A model, some data or a function that is handed over as an object, and not named, is called given.
Importing this folder does not import torch.
"""
