# lora: teach SmolVLM-256M-Instruct to name shapes in pictures that it draws itself, in minutes on a CPU
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: demo:shapes
max_pixels: 65536
val_set_size: 45
use_lora: true
learning_rate: 1e-3
warmup_steps: 3
num_train_epochs: 2
global_batch_size: 8
eval_on_start: true
eval_steps: 20
eval_samples: 4
