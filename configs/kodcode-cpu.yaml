# A small model on a laptop. These are starting values, not yet tuned.
# All 10,000 tasks are verified first, which takes some minutes, once.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  name: kodcode
sampling:
  max_new_tokens: 256
sft:
  max_steps: 90
  learning_rate: 2e-5
  per_device_train_batch_size: 2
  gradient_accumulation_steps: 2
rl:
  steps: 60
  prompts_per_step: 4
  samples_per_prompt: 8
  learning_rate: 5e-6
  validate_every: 20
  valid_limit: 64
eval:
  samples: 8
