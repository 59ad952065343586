"""What a saved or merged model holds, and where it stops."""

import resource
import signal
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from fdpo_ds import PreferenceEngine, UserError
from fdpo_ds.commands import cli
from tests import tiny
from tests.evaluation.scripted import TEMPLATE, chat_pair, scripted_model
from tests.ranks import RankError, fdpo, on_ranks

INPUTS = torch.tensor([[5, 9, 200, 17]])


def test_an_export_stops_at_the_end_token_that_it_was_trained_on():
    base = scripted_model(Path("base"), ["\n", "Yes.", "<|done|>", " Also", " Also"], template=None, eos="<|eot|>")
    Path("own.jinja").write_text(TEMPLATE)
    data = tiny.write_jsonl(Path("chat.jsonl"), [chat_pair("One?"), chat_pair("Two?")])
    shared = {"model_name_or_path": base, "dataset_name": data, "chat_template_path": "own.jinja", "report_to": "none"}
    fdpo("train", {"output_dir": "whole", "lora_r": 0}, {"output_dir": "lora"}, **shared)
    cli.main(["merge", "--model_name_or_path", "lora/final", "--output_dir", "merged"])
    for folder in ("whole/final", "whole/epoch-1", "merged", "lora/final"):
        tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
        inputs = tokenizer.apply_chat_template(
            chat_pair("?")["prompt"], add_generation_prompt=True, return_tensors="pt"
        )
        if folder == "lora/final":
            # An adapter is always loaded with its base's config.
            model.generation_config = GenerationConfig.from_pretrained(folder)
        new = model.generate(**inputs, max_new_tokens=5)[0, inputs.input_ids.shape[1] :]
        assert tokenizer.decode(new) == "Yes.<|done|>", folder
        assert tokenizer.eos_token_id in model.generation_config.eos_token_id


def _half_frozen():
    model = tiny.with_lora(tiny.model(), modules_to_save=["lm_head"])
    model.lm_head.modules_to_save["default"].weight.data *= 2
    for name, weight in model.named_parameters():
        weight.requires_grad_("lora_B" in name)
    return model


def _save_in_each_state(placement):
    def engine(model):
        return PreferenceEngine(model, weight_placement=placement)

    engine(_half_frozen()).save("frozen")
    beyond = _half_frozen()
    beyond.get_base_model().model.norm.weight.requires_grad_().data *= 3
    with pytest.raises(UserError, match=r"norm\.weight is trained but is no part of the adapter"):
        engine(beyond).save("beyond")
    for broken, value in ((tiny.model(), torch.inf), (_half_frozen(), torch.nan)):
        [weight for weight in broken.parameters() if weight.requires_grad][-1].data[-1, -1] = value
        with pytest.raises(UserError, match=r"broken was not written, because \S+ is not finite"):
            engine(broken).save("broken")


@pytest.mark.parametrize(("ranks", "placement"), [(1, "gathered"), (2, "sharded")])
def test_frozen_adapter_weights_are_saved_and_non_finite_ones_never(ranks, placement):
    on_ranks(ranks, _save_in_each_state, placement)
    loaded = PeftModel.from_pretrained(tiny.model(), "frozen")
    torch.testing.assert_close(loaded(INPUTS).logits, _half_frozen()(INPUTS).logits)
    (norm,) = load_file("beyond/other_weights.safetensors").values()
    assert norm.tolist() == [3] * len(norm)
    assert not list(Path().glob("*broken*"))


def _merge_within(most_bytes):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    cli.main(["merge", "--model_name_or_path", "adapter", "--output_dir", "merged"])


@pytest.mark.parametrize(
    ("scale", "most_bytes", "message"),
    [(1, 50_000, "Cannot write merged.*Make room"), (torch.nan, 10**9, "not finite")],
)
def test_a_merge_that_fails_says_why_and_leaves_nothing(scale, most_bytes, message, model_dir):
    adapted = tiny.with_lora(AutoModelForCausalLM.from_pretrained(model_dir))
    next(weight for weight in adapted.parameters() if weight.requires_grad).data *= scale
    adapted.save_pretrained("adapter")
    with pytest.raises(RankError, match=f"Error: .*{message}") as failure:
        on_ranks(1, _merge_within, most_bytes)
    assert (failure.value.code, list(Path().glob("*merged*"))) == (2, [])
