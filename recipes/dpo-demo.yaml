# dpo: teach SmolLM2-135M-Instruct to prefer a bare answer to a sentence, in minutes on a CPU
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: demo/train_pairs.jsonl
eval_data: demo/held_out_pairs.jsonl
system_prompt: Answer the question about this booking request.
use_lora: true
learning_rate: 2e-4
warmup_steps: 2
global_batch_size: 8
eval_steps: 8
eval_samples: 3
