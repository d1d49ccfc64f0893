"""Interactive labeling: ``ReviewSession``, its server, and the web front end.

Only the modules in ``learning`` import torch, so the server displays images before that import has finished.
"""
