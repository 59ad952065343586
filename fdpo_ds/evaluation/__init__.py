"""The benchmarks, one in each file, and the code that runs any of them."""
