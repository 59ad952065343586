# The TL;DR set-up of Pipano et al. (arXiv 2602.06788). Add --divergence dpo or chipo for its baselines.
model_name_or_path: meta-llama/Meta-Llama-3-8B-Instruct
dataset_name: trl-lib/tldr-preference
dataset_test_split: validation[:512]
# SquaredPO and β = 0.01 are the defaults. They are not stated, so that a --loss_type does not inherit them.
learning_rate: 5.0e-7
lr_scheduler_type: linear
num_train_epochs: 4
global_batch_size: 64
max_length: 2048
dtype: bfloat16
lora_r: 16
lora_alpha: 32
# This is the paper's stated value. TRL, which the paper builds on, turns dropout off; --lora_dropout 0 matches that.
lora_dropout: 0.05
# The paper does not say which layers it adapts.
lora_target_modules: all-linear
# The paper follows every training pair from epoch to epoch.
track_pairs: all
