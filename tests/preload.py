"""Imported once by the server that test ranks fork from."""

import contextlib
import gc

import transformers.models.llama.modeling_llama  # noqa: F401

import fdpo_ds.engine.train
import fdpo_ds.evaluation.local
import fdpo_ds.evaluation.validation
import fdpo_ds.tracking.report
import tests.tiny  # noqa: F401

with contextlib.suppress(ImportError):
    import fdpo_ds.evaluation.server
    import fdpo_ds.tracking.mlflow_mirror

# Fills SymPy's caches.
fdpo_ds.analyze_generator("squaredpo")
# Or every rank would copy all of these pages at its first collection.
gc.freeze()
