"""The printer that turns a kernel into CUDA or OpenCL C. Vectors become scalars, and narrow elements stay packed."""
