# `larm quickstart`: sized for about ten minutes on 2 CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:  # Left out if you name data of your own.
  name: starter
  difficulties: [warmup]
  train_ratio: 0.6
  valid_ratio: 0.1
  test_ratio: 0.3
sampling:
  max_new_tokens: 96
sft:
  max_steps: 30
  per_device_train_batch_size: 4
  learning_rate: 5e-5
  train_sampling_strategy: group_by_length
rl:
  steps: 8
  prompts_per_step: 8
  samples_per_prompt: 4
  validate_every: 8
  valid_limit: 16
  watched_tasks: 3
eval:
  samples: 4
