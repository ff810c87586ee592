# int8: LLaMA 7B on medical questions, with LoRA over an 8-bit base
model: huggyllama/llama-7b
needs_gpu: true
data: medical_meadow_small.json
prompt_template: prompts/medical.json
max_length: 256
train_on_inputs: true
num_train_epochs: 2
per_device_train_batch_size: 8
global_batch_size: 128
optim: adamw_torch
learning_rate: 2e-5
lr_scheduler_type: cosine
warmup_steps: 100
use_lora: true
lora_r: 8
lora_alpha: 16
lora_dropout: 0.1
lora_target_modules: [q_proj, v_proj]
quantize: int8
fp16: true
gradient_checkpointing: false
val_set_size: 0.1
eval_steps: 200
load_best_model_at_end: true
save_steps: 200
save_total_limit: 3
logging_steps: 10
