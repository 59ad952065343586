"""Imported once by the server that test ranks fork from."""

import contextlib
import gc

import torch
import transformers.models.llama.modeling_llama  # noqa: F401

import fdpo_ds.evaluation.validation
import fdpo_ds.generation.local
import fdpo_ds.training.train
import tests.tiny

with contextlib.suppress(ImportError):
    import fdpo_ds.generation.server
    import fdpo_ds.reports.report
    import fdpo_ds.runs.mlflow_mirror

# These load on first use, which takes most of a tiny run.
torch.set_num_threads(1)
fdpo_ds.engine.zero.skip_compiling()
tests.tiny.with_lora(tests.tiny.model())
if torch.cuda.is_available():
    import fdpo_ds.model.kernels.liger

# Fills SymPy's caches.
fdpo_ds.analyze_generator("squaredpo")
# Or every rank would copy all of these pages at its first collection.
gc.freeze()
