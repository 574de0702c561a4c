"""`kernels.block` in Triton, for training. Each kernel reads and writes every tensor once.

They compute in fp32. Import them only when needed: a Mac has no Triton.
"""
