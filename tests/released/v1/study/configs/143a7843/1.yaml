adam_epsilon: 1.0e-05
beta: 0.1
cache_dir: cache
dataset_name:
- pairs.jsonl
drop_highest_ches: 0.2
global_batch_size: 4
learning_rate: 0.02
lora_r: 2
mlflow_parent_run: 0bd33738f35444f9b09ae9c3a22937a7
model_name_or_path: model
num_train_epochs: 1.0
output_dir: study/seed-2
seed: 2
validation_size: 4.0
