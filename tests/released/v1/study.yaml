evaluations:
- benchmark: validation
  max_new_tokens: 6
grid:
  seed:
  - 1
  - 2
train:
  adam_epsilon: 1.0e-05
  beta: 0.1
  cache_dir: cache
  dataset_name: pairs.jsonl
  drop_highest_ches: 0.2
  global_batch_size: 4
  learning_rate: 0.02
  lora_r: 2
  model_name_or_path: model
  num_train_epochs: 1
  validation_size: 4
