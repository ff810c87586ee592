# lora: Qwen3-VL 4B, for images; bring your own --data
model: Qwen/Qwen3-VL-4B-Instruct
needs_gpu: true
max_pixels: 1048576
num_train_epochs: 2
global_batch_size: 16
learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_ratio: 0.03
use_lora: true
val_set_size: 0.02
eval_steps: 100
eval_samples: 4
logging_steps: 5
