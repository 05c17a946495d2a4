"""Settings of `batch` that the command line needs before it imports anything heavy."""

TIMEOUT_S = 300.0
TOP_KERNELS = 20
