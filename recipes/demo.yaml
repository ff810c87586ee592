# sft: teach SmolLM2-135M-Instruct to turn table bookings into JSON, in minutes on a CPU
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: demo/train.jsonl
eval_data: demo/held_out.jsonl
system_prompt: Turn the booking request into JSON.
use_lora: true
lora_r: 16
lora_alpha: 32
learning_rate: 1e-3
warmup_steps: 3
num_train_epochs: 1
global_batch_size: 8
eval_on_start: true
eval_steps: 10
eval_samples: 3
