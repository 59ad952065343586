from tests.evaluation.fixtures import evaluate, refused  # noqa: F401
