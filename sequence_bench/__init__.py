"""Language modelling, classification and recall benchmarks for the memory cores that the agents use."""

import lazy_loader

# The names are in __init__.pyi. They are imported lazily, so that `--help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
