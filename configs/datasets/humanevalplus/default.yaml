# HumanEval+ (Liu et al. 2023), Apache-2.0.
name: humanevalplus
source: evalplus/humanevalplus
hub_splits: [test]
benchmark: true
train_ratio: 0
valid_ratio: 0
test_ratio: 1
