from tests.evaluation.fixtures import evaluate  # noqa: F401
