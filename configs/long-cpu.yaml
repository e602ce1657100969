# A teacher's passing replies, then PPO, on three sources. In all, it takes about six hours on 2 cores.
# docs/teachers.md has the commands.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  # The last is your copy of APPS's training tasks from Codewars.
  source: [kodcode, mbpp, apps-codewars.jsonl.gz]
  weights: [3, 2, 1]
  decontaminate: [humanevalplus, mbppplus]
  target: stripped
sampling:
  max_new_tokens: 192
sandbox:
  timeout: 2
sft:
  replies: [runs/teacher]
  learning_rate: 2e-5
  per_device_train_batch_size: 2
  gradient_accumulation_steps: 2
  train_sampling_strategy: group_by_length
rl:
  steps: 200
  prompts_per_step: 16
  samples_per_prompt: 8
  probe_samples: 4
  skip_flat_groups: false  # Or the critic would never see a task that is always or never solved.
  loss_average: sequence
  learning_rate: 7e-6
  warmup_steps: 2
  save_every: 5
  validate_every: 40
  valid_limit: 256
eval:
  benchmarks: [humanevalplus]
  max_new_tokens: 512
