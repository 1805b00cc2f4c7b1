from divnorm._kernels.simd.operations import constant_power as constant_power  # SHIM
