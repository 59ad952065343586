# The preference stage of Tülu 3 8B (arXiv 2411.15124): length-normalised DPO on all weights.
# The figures are those of docs/tulu3.md and configs/train_configs/tulu3/tulu3_dpo_8b.yaml in allenai/open-instruct.
# Add --divergence squaredpo for length-normalised SquaredPO.
#
# What differs from the published run:
# - The pairs come in another order, and unusable ones are skipped.
# - open-instruct cuts the end off a long conversation. Here, a prompt of more than three quarters of max_length
#   also loses its beginning, so that the responses are still scored.
model_name_or_path: allenai/Llama-3.1-Tulu-3-8B-SFT
dataset_name: allenai/llama-3.1-tulu-3-8b-preference-mixture
# open-instruct calls this loss dpo_norm.
loss_type: sigmoid_norm
divergence: dpo
beta: 5
learning_rate: 5.0e-7
lr_scheduler_type: linear
warmup_steps: 0.1
weight_decay: 0
# Not confirmed. The published command sets no clipping, and its DeepSpeed file leaves it to Accelerate, which picks 1.
max_grad_norm: 1
num_train_epochs: 1
# 8 GPUs × 1 pair × 16 accumulation steps.
global_batch_size: 128
max_length: 2048
dtype: bfloat16
lora_r: 0
