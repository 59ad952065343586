import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from fdpo_ds import Pairs, PreferenceEngine
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.model.files import find_model
from fdpo_ds.model.loading import load_model, meta_model
from fdpo_ds.training.estimate import Hardware, estimate_memory
from fdpo_ds.training.settings import TrainSettings
from tests import plain, tiny
from tests.ranks import RankError, fdpo, on_ranks

GIB = 2**30


def test_dry_run_counts_and_writes_no_run(model_dir, data_file, tokenizer, capsys):
    fdpo(
        "train",
        dry_run=True,
        world_size=4,
        num_train_epochs=2,
        global_batch_size=4,
        model_name_or_path=model_dir,
        dataset_name=data_file,
    )
    output = capsys.readouterr().out
    tokens = sum(len(part) for pair in plain.tokenize(tokenizer, tiny.records(11)) for part in pair)
    for expected in ("divergence: squaredpo", "Steps:  6, 3 an epoch", f"Tokens: {2 * tokens}, {tokens} an epoch"):
        assert expected in output
    assert re.search(r"about [\d.]+ GiB on each of 4 GPUs", output)
    assert not any(Path(name).exists() for name in ("runs", "mlflow.db", "cache/reference"))


def test_dry_run_finds_a_truncated_download(data_file, tmp_path):
    weights = tiny.save_model(tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(RankError, match="Error: Cannot load the weights"):
        fdpo("train", dry_run=True, model_name_or_path="model", dataset_name=data_file)


def pairs_of(count, prompt, response):
    return Pairs.from_ids([([n + 3] * prompt, [1] * response, [2] * response) for n in range(count)])


def test_estimates_for_an_8b_model():
    shape = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    AutoConfig.for_model("llama", **shape).save_pretrained("model")

    def estimate(ranks, gib, **settings):
        settings = TrainSettings(**settings)
        meta = meta_model(find_model("model"), settings)
        return estimate_memory(
            meta, pairs_of(64, 335, 36), settings, DeepSpeedFile.read(None), Hardware(ranks, gib * GIB)
        )

    assert estimate(1, 24).total < 24 * GIB < estimate(1, 40).total < 40 * GIB
    assert estimate(1, 24).checkpointed_layers > estimate(1, 80).checkpointed_layers == 0
    assert estimate(8, 80, lora_r=0).total < 80 * GIB < estimate(1, 80, lora_r=0).total


def _estimated_and_measured(folder, lora_r):
    settings, files, pairs = TrainSettings(lora_r=lora_r), find_model(str(folder)), pairs_of(64, 200, 100)
    engine = PreferenceEngine(load_model(files, torch.bfloat16, settings))
    hardware = Hardware(1, torch.cuda.mem_get_info()[1])
    reference = engine.score(pairs)
    engine.train_step(pairs, reference)
    torch.cuda.reset_peak_memory_stats()
    engine.train_step(pairs, reference)
    estimate = estimate_memory(meta_model(files, settings), pairs, settings, DeepSpeedFile.read(None), hardware)
    return estimate.total, torch.cuda.max_memory_allocated()


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize("lora_r", [0, 16])
def test_the_estimate_holds_against_a_gpus_peak(lora_r, tmp_path):
    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16, "num_attention_heads": 8}
    ((estimated, measured),) = on_ranks(
        1, _estimated_and_measured, tiny.save_model(tmp_path / "model", **shape), lora_r
    )
    assert 0.9 * measured < estimated < 1.35 * measured
