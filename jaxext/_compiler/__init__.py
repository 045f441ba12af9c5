"""The compiler of kernels. `pipeline.py` lists the orders in which its passes run."""
