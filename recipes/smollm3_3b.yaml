# The preference stage of SmolLM3-3B: APO-zero on all weights.
# The figures are those of recipes/smollm3/dpo/apo.yaml in huggingface/alignment-handbook.
#
# The starting model is a branch of its repository, and the data is a sample of two splits. Save both in the working
# folder first. In a shell:
#
#   hf download HuggingFaceTB/SmolLM3-3B-checkpoints --revision it-SFT --local-dir SmolLM3-3B-it-SFT
#
# And in Python:
#
#   from datasets import concatenate_datasets, load_dataset
#   shares = {
#       "llama_3.1_tulu_3_8b_preference_mixture_no_think": 0.5,
#       "tulu_3_8b_pref_mix_Qwen3_32B_Qwen3_0.6B_think": 0.25,
#   }
#   splits = load_dataset("HuggingFaceTB/smoltalk2", "Preference").shuffle(seed=0)
#   splits = splits.select_columns(["prompt", "chosen", "rejected", "chat_template_kwargs"])
#   samples = [splits[name].take(int(share * len(splits[name]))) for name, share in shares.items()]
#   concatenate_datasets(samples).save_to_disk("smoltalk2-preference")
#
# What differs from the published run:
# - The pairs come in another order, and unusable ones are skipped.
# - The published file states no seed for its sample, so these may be other rows.
# - The schedule is DeepSpeed's, whose warm-up is one step behind that of transformers' cosine_with_min_lr.
model_name_or_path: SmolLM3-3B-it-SFT
dataset_name: smoltalk2-preference
loss_type: apo_zero
divergence: dpo
beta: 0.05
learning_rate: 1.0e-6
lr_scheduler_type: cosine
# This file ends the cosine at a tenth of the peak rate. If you pass another, copy the scheduler section into it.
deepspeed: zero3_cosine_floor
warmup_steps: 0.1
max_grad_norm: 0.2
num_train_epochs: 1
# 16 GPUs × 1 pair × 2 accumulation steps.
global_batch_size: 32
max_length: 24576
dtype: bfloat16
lora_r: 0
