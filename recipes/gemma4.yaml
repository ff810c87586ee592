# lora: Gemma 4 E4B, for text; bring your own --data
model: google/gemma-4-E4B-it
needs_gpu: true
max_length: 4096
num_train_epochs: 2
global_batch_size: 16
learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_ratio: 0.03
use_lora: true
val_set_size: 0.02
eval_steps: 100
logging_steps: 5
