"""Imported once by the server that test ranks fork from."""

import contextlib
import gc

import transformers.models.llama.modeling_llama  # noqa: F401

import fdpo_ds.engine.train
import tests.tiny  # noqa: F401

with contextlib.suppress(ImportError):
    import fdpo_ds.tracking.mlflow_run  # noqa: F401

# Or every rank would copy all of these pages at its first collection.
gc.freeze()
