"""The Python API of the commands: run directories, sweeps, statistics and reports."""

import lazy_loader

# Exports are listed in __init__.pyi and load lazily, so that a command's --help does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
