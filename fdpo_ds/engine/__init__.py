"""The DeepSpeed plugin: it plans how a model runs, places its weights, scores pairs and takes optimizer steps."""
