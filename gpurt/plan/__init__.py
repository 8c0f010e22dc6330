"""The passes that serve every backend, and the plan that they make. `pipeline.py` has their order."""
