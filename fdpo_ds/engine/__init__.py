"""The DeepSpeed wrapper, the reference pass and the training loop. The only user of deepspeed."""
