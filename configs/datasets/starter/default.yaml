# The model-written tasks that ship with larm.
name: starter
train_ratio: 0.7
valid_ratio: 0.1
test_ratio: 0.2
