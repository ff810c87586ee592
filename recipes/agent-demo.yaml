# grpo: teach SmolLM2-135M-Instruct to look a fact up with a tool before it answers, in minutes on a CPU
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: demo/tools.jinja
data: demo/lockers.jsonl
val_set_size: 16
environment: demo/lockers.py:Lockers
reward: demo/lockers.py:right_number
max_turns: 2
max_completion_length: 64
use_lora: true
learning_rate: 3e-4
warmup_steps: 2
global_batch_size: 4
max_steps: 20
eval_steps: 5
eval_on_start: true
