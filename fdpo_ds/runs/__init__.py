"""The run folder's format, and its mirror in MLflow. Needs no torch."""
