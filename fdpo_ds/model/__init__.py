"""Finding and loading models, and computing a pack's log-probs with them. Nothing here imports DeepSpeed."""
