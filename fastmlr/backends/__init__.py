"""Private. Turns checked tensors into kernel launches.

`cpu` has every launcher; `triton` and `cuda` share the GPU's between them, under the same names
and signatures. Launchers take any strides and dtype, and allocate their outputs through `outputs`.
"""
