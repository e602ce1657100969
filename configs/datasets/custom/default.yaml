# Your own file: set data.source, and data.columns if its columns have other names.
name: custom
train_ratio: 0.7
valid_ratio: 0.1
test_ratio: 0.2
