# KodCode (Xu et al. 2025) is licensed CC BY-NC 4.0.
# KodCode/KodCode-V1 and KodCode/KodCode-V1-SFT-R1 work as `source` too.
name: kodcode
source: KodCode/KodCode-Light-RL-10K
train_ratio: 0.7
valid_ratio: 0.1
test_ratio: 0.2
