"""The host side of the wgmma main loop on Hopper, which GEMM and convolution share."""
