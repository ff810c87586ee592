# grpo: teach SmolLM2-135M-Instruct to give a bare, right answer, from a reward alone, in minutes on a CPU
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: demo/train_pairs.jsonl
eval_data: demo/held_out_pairs.jsonl
columns: completion=chosen
system_prompt: Answer the question about this booking request.
reward: [exact_match, "length_limit:4"]
reward_weights: [0.8, 0.2]
max_completion_length: 12
use_lora: true
learning_rate: 3e-4
warmup_steps: 2
global_batch_size: 8
max_steps: 32
eval_steps: 8
eval_on_start: true
eval_samples: 3
