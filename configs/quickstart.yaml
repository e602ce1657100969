# `larm quickstart`: sized to finish within 15 minutes on 2 CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  name: starter
sampling:
  max_new_tokens: 128
sft:
  max_steps: 40
  per_device_train_batch_size: 4
  learning_rate: 5e-5
  train_sampling_strategy: group_by_length
rl:
  steps: 12
  prompts_per_step: 4
  samples_per_prompt: 8
  validate_every: 12
eval:
  samples: 4
