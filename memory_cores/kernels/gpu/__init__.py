"""Triton kernels. Each module is named after its operation in `ops` and exports `run_kernel`."""
