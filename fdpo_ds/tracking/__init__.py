"""What a run records. The only user of mlflow."""
