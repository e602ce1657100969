# HumanEval (Chen et al. 2021), MIT licence.
name: humaneval
source: openai/openai_humaneval
hub_splits: [test]
benchmark: true
train_ratio: 0
valid_ratio: 0
test_ratio: 1
