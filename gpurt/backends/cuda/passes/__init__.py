"""The passes that only CUDA runs. `pipeline.py` lists them in order."""
