# The paper's comparison at a size for two CPU cores. docs/study.md has its results.
train:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  # This file is in ch07/04_preference-tuning-with-dpo/ of github.com/rasbt/LLMs-from-scratch.
  # Save it in the working folder, or pass --set dataset_name=FILE.
  dataset_name: instruction-data-with-preference.json
  dataset_train_split: train[:548]
  validation_size: 64
  beta: 0.01
  # The paper's 5e-7 × 1,450 steps an epoch, spread over 121 steps.
  learning_rate: 6.0e-6
  num_train_epochs: 4
  global_batch_size: 4
  lora_dropout: 0.05
  track_pairs: all
grid:
  divergence: [dpo, squaredpo, chipo]
  seed: [1, 2]
evaluations:
  - {benchmark: validation, epochs: [1, 4], max_new_tokens: 48}
