"""Batched generation beside `generate` for one prompt at a time, as FastChat does it.

python benchmarks/generation.py small --model HuggingFaceTB/SmolLM2-135M-Instruct --data question.jsonl
python benchmarks/generation.py A --prompts 512 --max_new_tokens 256
"""

import argparse
import tempfile
import time
from pathlib import Path

import checkout  # noqa: F401
import torch

from fdpo_ds.data.files import read_records
from fdpo_ds.data.messages import turn
from fdpo_ds.doctor import workloads
from fdpo_ds.generation.local import LocalModel
from fdpo_ds.generation.replies import Request
from fdpo_ds.generation.settings import GenerationSettings
from fdpo_ds.model.attention import any_shape_attention
from fdpo_ds.model.devices import dtype_on, visible_devices
from fdpo_ds.model.files import find_model
from fdpo_ds.model.loading import load_model


def prompt_ids(record: dict, tokenizer) -> list[int]:
    if "prompt" in record:
        return tokenizer(record["prompt"]).input_ids
    chat = [turn("user", record.get("instruction") or record["turns"][0])]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("--model", help="a real model or adapter in place of the workload's random one")
    parser.add_argument("--data", type=Path, help="plain pairs, AlpacaEval's instructions or MT-Bench's questions")
    parser.add_argument("--prompts", type=int, default=80)
    parser.add_argument("--alone", type=int, default=8, help="how many of them are also generated one at a time")
    parser.add_argument("--max_new_tokens", type=int, default=128)
    arguments = parser.parse_args()
    if not arguments.model:
        workloads.write_model(arguments.workload, scratch / "model")
    files = find_model(arguments.model or str(scratch / "model"))
    tokenizer = files.load_tokenizer()
    records = [record for _, record in read_records(arguments.data, ())] if arguments.data else None
    records = (records or workloads.draw_records(arguments.workload, arguments.prompts))[: arguments.prompts]
    prompts = [prompt_ids(record, tokenizer) for record in records]

    # Greedy, so that both write the same text. Ours includes loading the model, and the other does not.
    started = time.perf_counter()
    responder = LocalModel(files, tokenizer, "model", scratch, GenerationSettings())
    replies = dict(responder.ask([Request(ids, arguments.max_new_tokens, 0) for ids in prompts], "Batched"))
    batched = (time.perf_counter() - started) / len(prompts)

    device = visible_devices()[0]
    model = load_model(files, dtype_on(device, "auto")).to(device)
    sample, same = range(0, len(prompts), max(1, len(prompts) // arguments.alone)), 0
    started = time.perf_counter()
    for index in sample:
        inputs = torch.tensor([prompts[index]], device=device)
        with any_shape_attention():
            output = model.generate(input_ids=inputs, do_sample=False, max_new_tokens=arguments.max_new_tokens)
        same += tokenizer.decode(output[0, inputs.shape[1] :], skip_special_tokens=True) == replies[index].text
    alone = (time.perf_counter() - started) / len(sample)

    lengths = [len(tokenizer(replies[index].text).input_ids) for index in range(len(prompts))]
    print(
        f"Tokens: {sum(map(len, prompts)) / len(prompts):.0f} a prompt, {sum(lengths) / len(lengths):.0f} an answer "
        f"({sum(lengths[index] for index in sample) / len(sample):.0f} in the sample).\n"
        f"Seconds an answer: {batched:.3f} batched, {alone:.3f} one at a time: {alone / batched:.1f}×. "
        f"{same} of {len(sample)} texts are the same."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
