"""Hot loops for a CPU, which Numba compiles. Each has a definition in torch, and is tested against it."""
