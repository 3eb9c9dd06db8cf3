"""One encoder for the BERT families: no padding, fused products, and the same code on CPU and GPU."""
